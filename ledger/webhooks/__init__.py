"""Tell other systems of halts, warnings, breaker trips and waiting approvals."""
