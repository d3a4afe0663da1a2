"""Copy one ledger into another: to move it between stores, or to merge it."""
