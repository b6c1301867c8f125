"""Hands plans on to a second reviewer: one zip with all that they need to run offline."""
