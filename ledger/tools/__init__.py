"""`@tool`: what it declares, the check of its arguments, and running it once approved."""
