"""Formats, keys, sealing and the verifier."""
