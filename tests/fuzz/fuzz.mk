# Coverage-guided fuzzing, SECONDS for each target. `make -j2 fuzz` runs both at once.
SECONDS ?= 600
FUZZ := build/fuzz
ATHERIS := $(FUZZ)/atheris/installed

.PHONY: fuzz fuzz-relay fuzz-archive

fuzz: fuzz-relay fuzz-archive

fuzz-relay fuzz-archive: fuzz-%: $(ATHERIS)
	PYTHONPATH=$(<D) $(BIN)/python tests/fuzz/run.py $* $(FUZZ)/$* \
		-max_total_time=$(SECONDS) -timeout=30 -print_final_stats=1 > $(FUZZ)/$*.log 2>&1 \
		|| { tail -n 40 $(FUZZ)/$*.log; exit 1; }
	@grep DONE $(FUZZ)/$*.log

$(ATHERIS): | .venv/dev
	$(BIN)/pip install --quiet --upgrade --target $(@D) atheris==3.0.0
	touch $@
