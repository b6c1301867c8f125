"""Key releases: the broker that decides them, and the ledger's side that logs them."""
