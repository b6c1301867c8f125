"""Several models, parameters or seeds of one plan, as separate runs, and their ranking."""
