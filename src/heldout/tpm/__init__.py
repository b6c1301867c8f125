"""What a TPM 2.0 signs and opens, read and written without one. Nothing here runs a program."""
