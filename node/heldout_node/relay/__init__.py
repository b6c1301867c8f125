"""The relay between harness and model, and the network probe.

This folder is also a folder image, started by `run relay` or `run probe`. So its modules use
the standard library only, and reach each other by relative imports.
"""
