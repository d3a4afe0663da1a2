"""Replay a stream from its records alone, and report where the log and the rules disagree."""
