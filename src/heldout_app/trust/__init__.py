"""Changes to a trust file: adding, revoking and rotating keys."""
