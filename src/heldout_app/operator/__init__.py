"""What an operator does to a home's storage: quotas, and removing what is no longer needed."""
