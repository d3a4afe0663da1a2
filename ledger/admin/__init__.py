"""What an operator changes: budgets, approvals, other processes' runs, holds and erasures."""
