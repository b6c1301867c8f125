"""Builds a recipe once, in a sandbox, and keeps the image."""
