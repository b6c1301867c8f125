"""Formats, keys, sealing and the verifier.

The public interface is `heldout_cli.api`. Every other module is private.
"""
