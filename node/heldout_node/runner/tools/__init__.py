"""The sandboxes in which a harness runs the commands that a model wrote."""
