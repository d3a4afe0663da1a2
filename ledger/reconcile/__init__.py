"""Read a provider's export, compare the ledger with it, and record the result."""
