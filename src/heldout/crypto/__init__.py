"""Keys, signatures, encryption and Merkle proofs."""
