"""Runs a program in a QEMU guest. It uses only the standard library, and runs inside a container.

`init.sh`, `agent` and `link` run in the guest. All else runs beside QEMU, and trusts nothing that
the guest sends.
"""
