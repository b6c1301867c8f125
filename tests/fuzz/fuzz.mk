# Coverage-guided fuzzing, SECONDS for each target. `make -j4 fuzz` runs them all at once.
SECONDS ?= 600
FUZZ := build/fuzz
ATHERIS := $(FUZZ)/atheris/installed

.PHONY: fuzz fuzz-relay fuzz-archive fuzz-bundle fuzz-event_log

fuzz: fuzz-relay fuzz-archive fuzz-bundle fuzz-event_log

fuzz-relay fuzz-archive fuzz-bundle fuzz-event_log: fuzz-%: $(ATHERIS)
	PYTHONPATH=$(<D):tests/support $(BIN)/python tests/fuzz/run.py $* $(FUZZ)/$* \
		-max_total_time=$(SECONDS) -timeout=30 -print_final_stats=1 > $(FUZZ)/$*.log 2>&1 \
		|| { tail -n 40 $(FUZZ)/$*.log; exit 1; }
	@grep DONE $(FUZZ)/$*.log

$(ATHERIS): | .venv/dev
	$(BIN)/pip install --quiet --upgrade --target $(@D) atheris==3.0.0
	touch $@
