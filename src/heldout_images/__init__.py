"""Builds SIF images, and fetches the programs that do so. Private: no name here is public."""
