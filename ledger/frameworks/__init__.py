"""The little that has to be known about agent frameworks. None of them is imported here."""
