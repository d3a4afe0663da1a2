"""Find a run by what a person calls it. Only the log is asked, through its primary key."""

from collections.abc import Iterable, Iterator

from ledger.errors import LedgerError, NoSuchRun
from ledger.log.store import Store
from ledger.log.streams import is_run
from projections.values import label

_AFTER_EVERY_ID = "\U0010ffff"


def resolve_run(store: Store, name: str) -> str:
    """The id that `name` stands for: an id, a unique prefix of one, or "last"."""
    if name == "last":
        if (newest := newest_run(store)) is None:
            raise NoSuchRun(f"the ledger at {store.location} has no runs yet")
        return newest
    prefix = label(name).strip().lower()
    first = _neighbour(store, ">=", prefix)
    if not prefix or first is None or not first.startswith(prefix) or not is_run(first):
        raise NoSuchRun(
            f"there is no run {name!r} in {store.location}; give an id, the start of one, or "
            "'last'; the command `runs` lists them"
        )
    second = None if first == prefix else _neighbour(store, ">", first)
    if second is not None and second.startswith(prefix):
        raise LedgerError(
            f"more than one run starts with {name!r}, such as {first} and {second}; "
            "give more of the id"
        )
    return first


def resolve_runs(store: Store, names: Iterable[str]) -> list[str]:
    """Each run once, in the order given. One wrong name refuses them all."""
    return list(dict.fromkeys(resolve_run(store, name) for name in names))


def resolve_stream(store: Store, name: str) -> str:
    """A run as `resolve_run` finds it, or the whole id of a stream that runs share."""
    if is_run(name):
        return resolve_run(store, name)
    # Not cut like a label: a meter's id ends with one.
    stream = name.encode(errors="backslashreplace").decode()
    if _neighbour(store, ">=", stream) == stream:
        return stream
    raise LedgerError(
        f"there is no stream {name!r} in {store.location}; give its whole id, as the field `saw` "
        "of a run's events has it, or admin:limits for the definitions"
    )


def newest_run(store: Store) -> str | None:
    stream = _neighbour(store, "<", _AFTER_EVERY_ID)
    while stream is not None and not is_run(stream):
        # One hop passes all the streams of a kind.
        stream = _neighbour(store, "<", stream[: stream.index(":") + 1])
    return stream


def streams_under(store: Store, prefix: str, after: str | None = None) -> Iterator[str]:
    """The streams whose ids have this prefix. Each takes one probe of the primary key."""
    stream = _neighbour(store, ">=" if after is None else ">", prefix + (after or ""))
    while stream is not None and stream.startswith(prefix):
        yield stream
        stream = _neighbour(store, ">", stream)


def count_streams(store: Store) -> int:
    """How many streams there are. It reads the whole index, so use it only for a progress bar."""
    return int(store.select("SELECT COUNT(*) FROM events WHERE originator_version = 1")[0][0])


def _neighbour(store: Store, comparison: str, stream: str) -> str | None:
    nearest = "MAX" if comparison == "<" else "MIN"
    sql = f"SELECT {nearest}(originator_id) FROM events WHERE originator_id {comparison} ?"
    ((found,),) = store.select(sql, (stream,))
    return found if isinstance(found, str) else None  # SQLite sorts an edited blob after all text
