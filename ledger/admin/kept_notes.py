"""Keep a run's review notes through its erasure.

They become content of the custody stream, under a new secret. So the run's own secret can go, and
a later erasure can still remove them.
"""

from ledger.log.content import ContentReader
from ledger.log.content_writer import ContentPolicy, ContentWriter
from ledger.log.digests import new_secret
from ledger.log.json_value import to_json
from ledger.log.statements import RowChanges
from ledger.log.store import Store
from ledger.queries.custody import RunCustody
from ledger.queries.rows import shown_content
from projections.custody import custody_stream


def keep_notes(store: Store, custody: RunCustody, rows: RowChanges) -> dict[str, str]:
    """Add the notes' copies to `rows`, and return each one's new digest by its old one."""
    owner, secret = custody_stream(custody.run_id), new_secret()
    reader = ContentReader(store, custody.run_id)
    writer = ContentWriter(owner, secret, ContentPolicy())
    kept = {}
    for digest in dict.fromkeys(review.note for review in custody.state.reviews):
        # An altered note must not get a digest that fits it.
        if digest and shown_content(reader, digest)["form"] == "exact":
            kept[digest] = writer.keep(
                to_json(reader.exact(digest, "a review's note").value()), rows
            )
    if kept:
        rows.insert("secrets", {"owner": owner}, secret=secret)
    return kept
