# Stock model servers and clients through the relay. Needs root, micromamba and 3 GB of disk.
SERVERS := build/servers
LLAMA_CPP := llama.cpp=9222=cpu*

.PHONY: test-servers test-lm-eval lock-servers

test-servers: .venv/dev $(foreach part,venv kserve llama,$(SERVERS)/$(part)/installed)
	$(BIN)/pytest tests/servers/test_servers.py

# Stock lm-eval through its adapter. It builds lm-eval's image, and needs no micromamba.
test-lm-eval: .venv/dev
	$(BIN)/pytest tests/servers/test_lm_eval.py

lock-servers:
	$(LOCK) tests/servers/requirements.in -o tests/servers/requirements.txt

$(SERVERS)/venv/installed: tests/servers/requirements.txt | .venv/dev
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --require-hashes -r $<
	touch $@

# The libraries of a folder image, at the same versions.
$(SERVERS)/kserve/installed: $(SERVERS)/venv/installed
	rm -rf $(@D)
	$(<D)/bin/pip freeze --all > $(<D)/versions.txt
	$(<D)/bin/pip install --quiet --no-compile --target $(@D) --constraint $(<D)/versions.txt kserve
	touch $@

$(SERVERS)/llama/installed: tests/servers/servers.mk
	micromamba create --quiet --yes --prefix $(abspath $(@D)) \
		--override-channels --channel conda-forge '$(LLAMA_CPP)'
	touch $@
