"""What-if's answer. Programs get each run as it comes; people get the totals first."""

from collections.abc import Collection, Iterator, Mapping
from heapq import nlargest

from cli.limit_options import Changes
from cli.tables import Form, say_csv
from cli.terminal import (
    clipped,
    complain,
    paragraph,
    say,
    say_json,
    say_streamed_json,
    table,
)
from cli.views.formats import counted, dollars_cell
from ledger.queries.whatif import SweepResult, WhatIfAnswer, WhatIfRow
from projections.money import format_dollars
from projections.values import suggest
from projections.whatif.totals import WhatIfSummary

_RUN_COLUMNS = tuple(WhatIfRow.__annotations__)
_HALTS_SHOWN, _UNKNOWN_SHOWN = 15, 3
FIXES = {
    "uncapped": "would be refused only for want of an output cap, which a limit on cost or tokens "
    "needs. Add one, such as --set max_output_tokens_per_call=1024",
    "unpriced": "would be refused only because a model had no price. Give it one under [prices] in "
    "haltledger.toml before you set max_cost; to try history, use max_total_tokens.",
    "opaque": "would be refused only for an endpoint whose usage cannot be capped or counted.",
}
CAVEATS = {
    "out_of_time": "counted as the same, but ended past the time limit: a timeout may have cut "
    "the last call short.",
    "actual_usage": "recorded no projections, so actual usage stood in. The live gate holds each "
    "call's worst case, and can halt sooner.",
    "no_failure_marks": "came from a format that marks no failed tools, so "
    "max_consecutive_tool_failures could count only commands with an exit status.",
    "inferred_lines": "did not record conversations, user messages or empty replies. The first two "
    "were inferred from the order of calls, so the live gate may decide otherwise.",
    "amended": "had that limit amended. The value to try stood in for the amended one too.",
    "later_turns": "would have lost only one turn to that halt. Their later turns were not tried, "
    "and count for no saving.",
    "repriced": "had a price corrected, so max_cost was tried at the corrected price.",
    "no_results": "had tools whose results the source left out, so a loop of those cannot be seen.",
}


class WhatIfPrinter:
    """Prints an answer in one form, and keeps the few runs that the text names."""

    def __init__(self, changes: Changes, answer: WhatIfAnswer) -> None:
        self._changes, self._answer = changes, answer
        self._runs, self._totals, _, self._damaged = answer
        self._halts: list[WhatIfRow] = []
        self._unknown: list[WhatIfRow] = []

    @property
    def has_runs(self) -> bool:
        return bool(self._totals[0].outcomes)

    def read(self, form: Form) -> None:
        """Take every run. JSON and CSV are written here, and text waits for `say`."""
        runs = self._noting_unknown()
        if form == "text" or self._changes.swept:
            halts = (run for run in runs if run["verdict"] == "halts")
            self._halts = nlargest(_HALTS_SHOWN, halts, key=importance)
            if form != "text" and self._changes.swept:
                _write_sweep(self._answer.sweep(self._changes.swept, self._changes.values), form)
        elif form == "csv":
            say_csv(_RUN_COLUMNS, (list(run.values()) for run in runs))
        else:
            say_streamed_json("runs", runs, self._answer.result)

    def say(self) -> None:
        changes, totals = self._changes, [each.summary() for each in self._totals]
        if changes.swept:
            _say_sweep(changes, totals)
            _say_notes(FIXES, totals)
        else:
            _say_answer(settings_words(changes), totals[0])
            _say_notes(FIXES, totals)
            # Runs that only lack a cap or a price say nothing about the limit.
            if sum(totals[0]["notes"].get(fix, 0) for fix in FIXES) < totals[0]["halts"]:
                _say_halts(self._halts, totals[0]["halts"])
            _say_unknown(self._unknown, totals[0])
        _say_notes(CAVEATS, totals)
        if self._damaged:
            say()
            say(f"This leaves out {counted(len(self._damaged), 'damaged run')}.", "red")

    def warn_of_unused_tools(self) -> None:
        for warning in unused_tool_warnings(self._changes, self._answer):
            complain(warning)

    def _noting_unknown(self) -> Iterator[WhatIfRow]:
        for run in self._runs:
            if run["verdict"] == "unknown" and len(self._unknown) < _UNKNOWN_SHOWN:
                self._unknown.append(run)
            yield run


def unused_tool_warnings(changes: Changes, answer: WhatIfAnswer) -> Iterator[str]:
    """Of each limit on a tool that no run called. A misspelling would pass for good news."""
    called = answer.tools_called
    for name in changes.limits[0].tools:
        if answer.totals[0].outcomes and name not in called:
            advice = f"; {suggest(name, sorted(called))}" if called else ""
            yield f"none of these runs called a tool {name!r}{advice}"


def _write_sweep(result: SweepResult, form: Form) -> None:
    if form == "csv":
        rows = result["sweep"]
        say_csv(list(rows[0]), (list(row.values()) for row in rows))
    else:
        say_json(result)


def savings(totals: WhatIfSummary) -> str:
    """What the new halts would save, in words. A sum with unknown parts is a floor."""
    tokens, cost = counted(totals["known_tokens_saved"], "token"), totals["known_cost_saved_micros"]
    parts = [counted(totals["steps_saved"], "step")]
    for known, unknown_runs, nothing in (
        (tokens, totals["runs_with_unknown_tokens"], "an unknown number of tokens"),
        (format_dollars(cost), totals["runs_with_unknown_cost"], "an unknown cost"),
    ):
        if unknown_runs == totals["halts"]:
            parts.append(nothing)
        elif unknown_runs:
            parts.append(f"at least {known} (unknown for {counted(unknown_runs, 'run')})")
        else:
            parts.append(known)
    return f"{parts[0]}, {parts[1]} and {parts[2]}"


def had_succeeded(totals: WhatIfSummary) -> str:
    good, open_ended = totals["halts_succeeded"], totals["halts_without_outcome"]
    if open_ended == totals["halts"]:
        return "Nothing records whether they had succeeded."
    if open_ended:
        return f"{good:,} of them had succeeded, and for {open_ended:,} no outcome is recorded."
    return f"{good:,} of them had succeeded." if good else "None of them had succeeded."


def importance(run: WhatIfRow) -> tuple[int, ...]:
    saved = run["cost_saved_micros"], run["tokens_saved"], run["steps_saved"]
    return bool(run["succeeded"]), *(amount or 0 for amount in saved)


def settings_words(changes: Changes) -> str:
    rules = [] if changes.rules is None else [f"rules version {changes.rules}"]
    return ", ".join([*rules, *(f"{field}={value}" for field, value in changes.fixed.items())])


def verdict_words(totals: WhatIfSummary) -> str:
    runs = counted(totals["runs"], "run")
    if totals["halts"]:
        return f"{totals['halts']:,} of {runs} would halt. {had_succeeded(totals)}"
    rest = f", and {totals['unknown']:,} cannot be told" if totals["unknown"] else ""
    return f"No new halt. {totals['same']:,} of {runs} would go the same{rest}."


def _say_answer(settings: str, totals: WhatIfSummary) -> None:
    paragraph(f"With {settings}:")
    paragraph(verdict_words(totals), colour="red" if totals["halts_succeeded"] else None)
    if not totals["halts"]:
        return
    paragraph(f"That saves {savings(totals)}.")
    if totals["unknown"]:
        say(
            f"Of the others, {totals['same']:,} stay the same "
            f"and {totals['unknown']:,} cannot be told."
        )
    say()
    rows = [["REASON", "HALTS", "HAD SUCCEEDED"]]
    for reason, n in totals["reasons"].items():
        succeeded = floor(f"{n['succeeded']:,}", n["without_outcome"], n["halts"])
        rows.append([reason, f"{n['halts']:,}", succeeded])
    _say_floors(rows, right=(1, 2))


def floor(known: str, unknown_runs: int, runs: int) -> str:
    return known if not unknown_runs else f">={known}" if unknown_runs < runs else "unknown"


def _say_floors(rows: list[list[str]], right: Collection[int]) -> None:
    table(rows, right=right)
    if any(cell.startswith(">=") for row in rows for cell in row):
        say(">= marks a floor: for some of the runs it is unknown.")


def note_words(notes: Mapping[str, str], totals: list[WhatIfSummary]) -> Iterator[str]:
    """Each of `notes` that applies, with the number of runs that it applies to."""
    for note, words in notes.items():
        counts = {each["notes"].get(note, 0) for each in totals}
        if any(counts):
            yield f"{'Up to ' if len(counts) > 1 else ''}{counted(max(counts), 'run')} {words}"


def _say_notes(notes: Mapping[str, str], totals: list[WhatIfSummary]) -> None:
    for words in note_words(notes, totals):
        say()
        paragraph(words)


def _say_halts(runs: list[WhatIfRow], halts: int) -> None:
    # One column of savings fits, so it is the most telling one that any run knows.
    is_priced = any(run["cost_saved_micros"] for run in runs)
    has_tokens = any(run["tokens_saved"] for run in runs)
    in_dollars = is_priced or not has_tokens
    rows = [["RUN", "REASON", "STEPS RUN", "SAVED" if in_dollars else "TOKENS SAVED", "SUCCEEDED"]]
    for run in runs:
        saved = run["cost_saved_micros"] if in_dollars else run["tokens_saved"]
        rows.append(
            [
                run["id"],
                (run["reason"] or "").removeprefix("limit_").removeprefix("repeated_"),
                f"{run['steps_run']:,} of {run['steps_run'] + (run['steps_saved'] or 0):,}",
                "unknown" if saved is None else dollars_cell(saved) if in_dollars else f"{saved:,}",
                {True: "yes", False: "no", None: "unknown"}[run["succeeded"]],
            ]
        )
    say()
    table(rows, right=(2, 3), colours=[None, *("red" if r["succeeded"] else None for r in runs)])
    if halts > len(runs):
        say(f"And {halts - len(runs):,} more. For every run, add --csv or --json.")
    elif halts == 1:
        paragraph(runs[0]["detail"] or "", "Why: ")


def _say_unknown(runs: list[WhatIfRow], totals: WhatIfSummary) -> None:
    if not runs:
        return
    good = (
        f" ({totals['unknown_succeeded']:,} had succeeded)" if totals["unknown_succeeded"] else ""
    )
    such_as = ", such as" if totals["unknown"] > len(runs) else ""
    say()
    paragraph(f"The record cannot tell for {counted(totals['unknown'], 'run')}{good}{such_as}:")
    for run in runs:
        clipped(run["detail"] or "", f"  {run['id']}  ")


def _say_sweep(changes: Changes, totals: list[WhatIfSummary]) -> None:
    others = f", with {settings_words(changes)}" if settings_words(changes) else ""
    paragraph(f"Each value of {changes.swept} on {counted(totals[0]['runs'], 'run')}{others}:")
    say()
    rows = [["VALUE", "HALTS", "HAD SUCCEEDED", "UNKNOWN", "STEPS SAVED", "TOKENS", "COST"]]
    for value, each in zip(changes.values, totals, strict=True):
        cells = [value, f"{each['halts']:,}"]
        for known, unknown_runs in (
            (f"{each['halts_succeeded']:,}", each["halts_without_outcome"]),
            (f"{each['unknown']:,}", 0),
            (f"{each['steps_saved']:,}", 0),
            (f"{each['known_tokens_saved']:,}", each["runs_with_unknown_tokens"]),
            (dollars_cell(each["known_cost_saved_micros"]), each["runs_with_unknown_cost"]),
        ):
            cells.append(floor(known, unknown_runs, each["halts"]))
        rows.append(cells)
    _say_floors(rows, right=range(7))
