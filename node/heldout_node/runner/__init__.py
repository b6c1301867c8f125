"""The runner: everything between prolog and epilog. It is never root on a real node."""
