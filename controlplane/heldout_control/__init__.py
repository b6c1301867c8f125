"""Gate, ledger, key broker and courier. Private: no name here is a public interface."""
