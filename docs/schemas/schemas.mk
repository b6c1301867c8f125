.PHONY: schemas

schemas: .venv/runtime
	$(BIN)/python -m heldout.schemas docs/schemas
