"""What lives on which device: pure policies, the ledger that follows them, and the moves."""
