"""The web console that `haltledger serve` runs. It asks the same queries as the commands."""
