"""The files that people type, and the defaults that fill them in."""
