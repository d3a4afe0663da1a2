"""How each coding agent is pointed at the proxy: one file for each, listed in `registry.py`."""
