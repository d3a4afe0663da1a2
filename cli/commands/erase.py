from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

import click

from cli.options import by_option, chosen_note, command_line, json_option, note_options, open_ledger
from cli.terminal import EXIT_ERROR, complain, heading, paragraph, progress, say, say_json, table
from cli.views.custody import signed
from cli.views.formats import counted, moment
from ledger.admin import erase_plan
from ledger.admin.custody import signature
from ledger.admin.erase import erase, preview
from ledger.context import LedgerContext
from ledger.queries.rows import JsonRow
from ledger.queries.run_ids import resolve_run
from projections.durations import parse_duration


def _cutoff(context: click.Context, option: click.Parameter, age: str | None) -> datetime | None:
    if age is None:
        return None
    if age.endswith("m"):
        raise click.BadParameter(
            f"{age!r} could be minutes or months; give days or hours, such as 180d or 0.5h"
        )
    if age[-1:].isalpha():  # a bare 90 would be seconds, and erase nearly everything
        with suppress(ValueError, OverflowError):
            return datetime.now(UTC) - parse_duration(age)
    raise click.BadParameter(f"{age!r} is no age; give one with its unit, such as 90d or 12h")


@click.command("erase")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--user", "users", metavar="ID", multiple=True, help="Every run of this user.")
@click.option(
    "--older-than",
    "cutoff",
    metavar="AGE",
    callback=_cutoff,
    help="Every run whose last event is older than this, such as 90d.",
)
@click.option("--yes", is_flag=True, help="Erase. Without it, nothing changes.")
@by_option
@note_options
@json_option
def command(
    runs: tuple[str, ...],
    users: tuple[str, ...],
    cutoff: datetime | None,
    yes: bool,
    by: str,
    note: str | None,
    older_note: str | None,
    as_json: bool,
) -> int:
    """Remove runs' content, secrets and user ids for good.

    Without --yes it is a preview. Events stay, so `audit` and `verify` still pass. A run that is
    live or held is left, and the command exits 2, except that --older-than just lists it.
    """
    note = chosen_note(note, older_note, command_line("runs --reason"))
    if bool(runs) + len(users) + bool(cutoff) != 1:
        raise click.UsageError("give just one of these: RUN..., --user ID or --older-than AGE")
    if users == ("",):
        raise click.UsageError("--user is empty; give the id that the runs were started with")
    store, user = open_ledger("write" if yes else "read"), next(iter(users), None)
    if user:
        chosen = erase_plan.runs_of_user(store, user)
    elif cutoff:
        chosen = erase_plan.runs_quiet_since(store, cutoff)
    else:
        chosen = list(dict.fromkeys(resolve_run(store, name) for name in runs))
    signed = signature(store, chosen, by, note, user)
    with progress("Erasing" if yes else "Checking", lambda: len(chosen)) as advance:
        done = erase(LedgerContext(store), chosen, signed, advance) if yes else None
        done = done or preview(store, chosen, advance)
    facts = {
        "preview": not yes,
        "older_than": cutoff,
        **signed._asdict(),
        **asdict(done),
        "sub_runs_left": erase_plan.sub_runs_left(store, chosen),
        "labelled_with_user": erase_plan.runs_labelled_with(store, chosen, user) if user else [],
    }
    if as_json:
        say_json(facts)
    else:
        sample = erase_plan.recognisable(store, done.erased[:MOST_RUNS])
        say_erasure(facts, sample, of_user=bool(user), has_server=store.has_server)

    refused = [run for run in done.refused if not cutoff or run["cause"] == "damaged"]
    if refused:
        causes = ", ".join(dict.fromkeys(run["cause"] for run in refused))
        complain(f"cannot erase {counted(len(refused), 'run')}: {causes}")
    if done.scrub_error:
        complain(f"erased bytes may still be in the files: {done.scrub_error}; then erase again")
    return EXIT_ERROR if refused or done.scrub_error else 0


MOST_RUNS = 20
# For each cause of a refusal: what it means, and the command that clears the way.
_OBSTACLES = {
    "running": ("is still running. Wait for its end, or stop it:", "cancel {}"),
    "waiting": ("waits for an approval or a resume. Let it finish, or stop it:", "cancel {}"),
    "interrupted": ("was interrupted, and could still go on. Resume it, or end it:", "cancel {}"),
    "held": ("is held {}. Once the hold may end:", "hold --release {}"),
    "damaged": ("has a damaged record of holds, so it may be held. See:", "audit"),
}


def say_erasure(facts: JsonRow, sample: list[JsonRow], *, of_user: bool, has_server: bool) -> None:
    """`sample` describes the first of the erased runs."""
    is_preview, erased = facts["preview"], facts["erased"]
    if facts["older_than"]:
        say(f"Selected the runs with no event since {moment(facts['older_than'])}.")
    if erased:
        verb = "Would erase" if is_preview else "Erased"
        say(f"{verb} the content, secret and user id of {counted(len(erased), 'run')}:", bold=True)
        table([["RUN", "LAST EVENT", "NAME"], *map(_cells, sample)], indent="  ")
        _say_rest(len(erased))
        why = f": {facts['reason']}" if facts["reason"] else ""
        paragraph(f"{'To be recorded' if is_preview else 'Recorded'} as by {facts['by']}{why}")
    elif facts["already_erased"] or facts["refused"]:
        say("No run would be erased." if is_preview else "No run was erased.")
    else:
        say("No run matches, so there is nothing to erase.")
    if earlier := facts["already_erased"]:
        say(f"Already erased: {counted(len(earlier), 'run')}.")
    if users := facts["users_forgotten"]:
        paragraph(
            f"{'Would remove' if is_preview else 'Removed'} the secret of {counted(users, 'user')} "
            "with no other run, which starts their budgets afresh."
        )
    _say_refused(facts["refused"])
    if of_user and facts["refused"]:
        paragraph("The user's id and secret stay in the ledger until those runs are erased too.")
    if left := facts["sub_runs_left"]:
        heading(f"Not selected, so left with their content: {counted(len(left), 'sub-run')}")
        _say_runs(left)
    if labelled := facts["labelled_with_user"]:
        heading("The user's id stays for good in the name, route, source or tags of:")
        _say_runs(labelled)
    if erased:
        say()
        server = ", and PostgreSQL's WAL and dead rows until it reuses them" * has_server
        paragraph(
            "The events stay, with their names, tags, times and numbers. "
            f"Out of reach: backups, exported bundles and reports{server}."
        )
        if is_preview:
            say("Nothing changed. To erase, which cannot be undone, add --yes.")


def _cells(run: JsonRow) -> list[str]:
    at = run["last_event_at"]
    return [run["id"], moment(at) if at else "unknown", run["name"]]


def _say_refused(refused: Sequence[JsonRow]) -> None:
    if refused:
        heading(f"Not erased: {counted(len(refused), 'run')}")
    for run in refused[:MOST_RUNS]:
        meaning, fix = _OBSTACLES[run["cause"]]
        paragraph(f"Run {run['id']} {meaning.format(run['hold'] and signed(run['hold']))}", "  ")
        say(f"    {command_line(fix.format(run['id']))}")
    _say_rest(len(refused))


def _say_runs(run_ids: Sequence[str]) -> None:
    for run_id in run_ids[:MOST_RUNS]:
        say(f"  {run_id}")
    _say_rest(len(run_ids))


def _say_rest(count: int) -> None:
    if count > MOST_RUNS:
        say(f"  and {count - MOST_RUNS:,} more; --json has all")
