"""Converts Docker and OCI images into SIFs.

An image is hostile. None of its programs is run, and none of its names becomes a path on this
machine: its layers are merged in memory, and the result is streamed to mksquashfs.
"""
