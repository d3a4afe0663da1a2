"""A made-up month of agents at work, for `demo --history`. It goes through the real gate."""
