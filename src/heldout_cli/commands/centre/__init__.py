"""The centre's commands, under `heldout site`."""
