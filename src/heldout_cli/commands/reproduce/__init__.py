"""The commands for reproducing a paper."""
