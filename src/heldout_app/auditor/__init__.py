"""What an auditor or a witness does: verify, audit, compare and cosign."""
