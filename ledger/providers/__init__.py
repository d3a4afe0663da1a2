"""What the ledger knows about each provider of models. Nothing here does I/O.

A provider is a `Provider` (provider.py) with its `WireFormat`s (base.py), listed in registry.py.
"""
