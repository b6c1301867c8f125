"""What level a host can reach. A script gathers facts, pure code judges them, and a run proves."""
