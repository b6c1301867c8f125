# Tests that boot emulated machines. Needs root. They print what they count.
.PHONY: test-machine

test-machine: .venv/dev
	$(COMPILE)
	$(BIN)/pytest tests/machine --timeout=1800 -rP
