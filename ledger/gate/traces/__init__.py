"""Runs, model calls and tools as OpenTelemetry spans. Only `run_spans` imports OpenTelemetry."""
