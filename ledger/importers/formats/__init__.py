"""One reader for each format. Each has `recognises(record)` and `read(records)`."""
