"""A provider's bill beside what the ledger booked, and the event that records the result."""
