"""The commands of auditors and witnesses."""
