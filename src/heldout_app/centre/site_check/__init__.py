"""What level a host can reach. One script gathers the facts, and pure code judges them."""
