"""Reproducing a paper: read its repository, build an image, and hand the plans on."""
