"""The control plane's large files, and how they share its disk."""
