"""Decide recorded runs again, under limits or a budget that they did not have."""
