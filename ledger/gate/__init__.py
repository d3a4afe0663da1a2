"""The gate: a run asks before it works, and reports afterwards.

writer.py commits a draft; operations.py says what each request writes; run.py and calls.py are the
blocks that users see. No rule lives here: each verdict is from `projections.rules.decide`.
"""
