"""The append-only ledger, and the runs and datasets that its events describe."""
