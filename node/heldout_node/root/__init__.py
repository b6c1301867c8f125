"""The code that runs as root: prolog and epilog."""
