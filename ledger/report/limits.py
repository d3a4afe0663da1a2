"""The limits that runs had, and the runs that lacked one on cost or time."""

from collections import Counter

from ledger.queries.rows import JsonRow
from ledger.report.audited_run import AuditedRun
from ledger.report.capped_list import CappedList

# An application may work out a new limit for every run.
MOST_SETS = 5_000
MOST_NAMES = 5


class LimitSets:
    """Each distinct set of run limits, with its route and why. Code sets them, so no event says
    who changed one: its first run and that run's process are all that the log knows."""

    def __init__(self, most_rows: int | None) -> None:
        self._most_rows = most_rows
        self._most_sets = most_rows and max(most_rows, MOST_SETS)
        self._sets: dict[tuple[str | None, ...], JsonRow] = {}
        self._uncounted_runs = 0

    def add(self, run: AuditedRun) -> None:
        started = run.state.started
        key = started.route, started.route_why, started.limits.model_dump_json()
        first = {"first_at": started.at, "first_run_id": run.id, "first_owner": started.owner}
        if key not in self._sets:
            if len(self._sets) == self._most_sets:
                self._uncounted_runs += 1
                return
            limits = started.limits.model_dump(mode="json")
            terms = {"route": started.route, "why": started.route_why, "limits": limits}
            names = {"names": [], "has_more_names": False}
            self._sets[key] = terms | names | {"runs": 0, **first, "last_at": started.at}
        found = self._sets[key]
        found["runs"] += 1
        if started.name not in found["names"]:
            if len(found["names"]) < MOST_NAMES:
                found["names"].append(started.name)
            else:
                found["has_more_names"] = True
        found["last_at"] = max(found["last_at"], started.at)
        if started.at < found["first_at"]:
            found |= first

    @property
    def facts(self) -> JsonRow:
        listing = CappedList(self._most_rows)
        for found in self._sets.values():
            listing.add(found, found["last_at"])
        return listing.facts | {"uncounted_runs": self._uncounted_runs}


class Unlimited:
    def __init__(self, most_rows: int | None) -> None:
        self._runs = CappedList(most_rows)
        self._counts = Counter(dict.fromkeys(("no_cost_limit", "no_time_limit", "neither"), 0))

    def add(self, run: AuditedRun) -> None:
        no_cost, no_time = run.cost_limit is None, run.time_limit is None
        if not (no_cost or no_time):
            return
        self._counts.update(
            no_cost_limit=no_cost, no_time_limit=no_time, neither=no_cost and no_time
        )
        row = run.named | {"started_at": run.started_at}
        row |= {"cost_limit": run.cost_limit, "time_limit": run.time_limit}
        row |= {name: run.figures[name] for name in ("cost_micros", "elapsed_ms")}
        self._runs.add(row, (no_cost, no_time, run.state.settled.cost_micros))

    @property
    def facts(self) -> JsonRow:
        return {**self._counts, **self._runs.facts}
