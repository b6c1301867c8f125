"""A home: one party's folder of keys and state, and how it is made, joined and backed up."""
