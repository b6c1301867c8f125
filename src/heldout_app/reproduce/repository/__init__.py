"""Reads a repository, without running any of it, and proposes a recipe and a plan."""
