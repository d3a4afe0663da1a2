"""Work that goes on apart from its caller: threads, cancelled requests and kept outcomes."""
