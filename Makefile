PYTHON ?= python3
BIN := .venv/bin
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
# Tests and benchmarks start thousands of processes, which may be forbidden to cache bytecode.
COMPILE := $(BIN)/python -m compileall -q src/heldout src/heldout_* controlplane node simulate

# Tests spend much of their time waiting, so there are more workers than cores.
WORKERS ?= 4
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder

.PHONY: demo check test test-fresh lint bench commands lock

demo: .venv/runtime
	HELDOUT_HOME=$${HELDOUT_HOME:-build/demo-home} $(BIN)/heldout demo

check: lint
	$(COMPILE)
	$(PYTEST) tests/component tests/unit
	home=$$(mktemp -d) && trap 'rm -rf "$$home"' EXIT && HELDOUT_HOME=$$home/home $(BIN)/heldout demo

test: lint
	$(COMPILE)
	$(PYTEST) --durations=30

test-fresh: .venv/runtime
	$(BIN)/python tests/fresh_root.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Every comparison runs, whichever miss their targets.
bench: .venv/dev
	$(COMPILE)
	missed=0; for name in machine weights evaluation relay relay_in_run data check evidence first_command sandboxes microvm shards tpm; do \
		$(BIN)/python bench/$$name.py || missed=1; done; exit $$missed

include examples/examples.mk tests/servers/servers.mk tests/fuzz/fuzz.mk
include docs/schemas/schemas.mk
include tests/ansible/ansible.mk
include tests/slurm/slurm.mk
include tests/machine/machine.mk

commands: .venv/runtime
	$(BIN)/python docs/reference/write_commands.py docs/reference/commands.md

lock:
	$(LOCK) pyproject.toml -o requirements/runtime.txt
	$(LOCK) pyproject.toml requirements/dev.in -c requirements/runtime.txt -o requirements/dev.txt

.venv/runtime: pyproject.toml requirements/runtime.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/runtime.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/dev: .venv/runtime requirements/dev.txt
	$(BIN)/pip install --quiet --require-hashes -r requirements/dev.txt
	touch $@
