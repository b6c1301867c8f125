# Slurm as centres run it. Needs root. See docs/guides/centre.md.
END_TO_END := -m lab \
	tests/lab/heldout_control/test_scheduler.py tests/lab/test_run.py tests/lab/heldout_node/test_endings.py tests/lab/heldout_control/test_no_key.py \
	tests/lab/heldout_node/test_account.py
DEBIAN_13 := $(BIN)/python tests/slurm/debian13.py

.PHONY: test-slurm test-slurm-host test-slurm-24.11 test-pyslurm

test-slurm: test-slurm-host test-slurm-24.11

test-slurm-host: .venv/dev
	$(BIN)/pytest $(END_TO_END) tests/slurm/test_accounting.py

test-slurm-24.11: .venv/runtime
	$(DEBIAN_13) -- $(END_TO_END) tests/slurm/test_epilog_list.py tests/slurm/test_run_in_job.py

test-pyslurm: .venv/runtime
	$(if $(PYSLURM),,$(error Set PYSLURM to a wheel of pyslurm 24.11 for Debian 13))
	$(DEBIAN_13) '$(PYSLURM)' -- tests/slurm/test_pyslurm.py
