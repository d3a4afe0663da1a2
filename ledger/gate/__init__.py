"""The gate: a run asks before it works, and reports afterwards.

run.py and calls.py are the blocks that users see. The other folders get at a run through
handle.py, whose `writer_of` gives its `RunWriter` (writer.py). That commits a draft, to which the
operations in operations.py add events. No rule lives here: each verdict is from
`projections.rules.decide`.
"""
