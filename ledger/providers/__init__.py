"""Wire formats: what a request asks for and what a reply says. Nothing here does I/O."""
