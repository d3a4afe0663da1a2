from contextlib import closing

from ledger.log.connect import open_store
from ledger.log.streams import LATEST, read_back
from projections.chain import Record


def test_the_end_of_a_long_stream_is_read_without_passing_over_the_rest(sqlite_db):
    def instructions(stream, length):
        store.append([Record(stream, n + 1, "any", b"{}", "") for n in range(length)], [])
        ticks = []
        with store.datastore.connection() as connection:
            connection.set_progress_handler(lambda: ticks.append(1), 1)
            found = read_back(store, stream, 0, LATEST, 5)
            connection.set_progress_handler(None, 1)
        assert [record.version for record in found] == list(range(length - 4, length + 1))
        return len(ticks)

    with closing(open_store(sqlite_db, "create")) as store:
        assert instructions("long", 2_000) < 2 * instructions("short", 10)
