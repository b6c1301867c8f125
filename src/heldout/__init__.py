"""Formats, keys, sealing and the verifier.

The public interface is `heldout_cli.api` and `heldout.errors`. Every other module is private.
"""
