"""Questions about what runs said and did, word for word: search, whole requests and diff."""
