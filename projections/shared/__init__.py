"""Limits that many runs share: budgets, the breaker, and the limits of a sub-run's ancestors.

A run's events echo into other streams in the same transaction (echoes.py). A budget's or the
breaker's stream is a meter of those echoes (meter.py). Each event that read another stream records
the version that it saw, so the audit can read what the gate read.
"""
