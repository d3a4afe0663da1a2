"""The HTTP transport that puts an SDK behind the gate."""
