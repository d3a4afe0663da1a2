"""Bring in the logs of other programs. One reader a format yields the one shape in shape.py."""
