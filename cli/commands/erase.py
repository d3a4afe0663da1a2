import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import click

from cli.options import by_option, chosen_note, command_line, json_option, note_options, open_ledger
from cli.terminal import EXIT_ERROR, complain, heading, paragraph, progress, say, say_json, table
from cli.time_options import read_age
from cli.views.actor import beside
from cli.views.custody import signed
from cli.views.formats import counted, moment
from ledger.admin.erase import Erasure, ErasureTarget, RefusedRun, erase_runs
from ledger.admin.erase_plan import RunLabel, run_labels
from ledger.context import LedgerContext

MOST_RUNS = 20
# For each cause of a refusal: what it means, and the command that clears the way.
_OBSTACLES = {
    "running": ("is still running. Wait for its end, or stop it:", "cancel {}"),
    "idle": ("is idle, and another turn could enter it. End it first:", "finish {}"),
    "waiting": ("waits for an approval or a resume. Let it finish, or stop it:", "cancel {}"),
    "interrupted": ("was interrupted, and could still go on. Resume it, or end it:", "cancel {}"),
    "held": ("is held {}. Once the hold may end:", "hold --release {}"),
    "damaged": ("is damaged, so it may be held, live or not meant. See:", "audit"),
}


def _cutoff(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    age = read_age(context, option, text)
    return None if age is None else datetime.now(UTC) - age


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
@click.option(
    "--keep-review-notes", is_flag=True, help="Keep the notes of reviews, until a later erasure."
)
@click.option("--yes", is_flag=True, help="Erase. Without it, nothing changes.")
@by_option
@note_options
@json_option
def command(
    runs: tuple[str, ...],
    users: tuple[str, ...],
    cutoff: datetime | None,
    keep_review_notes: bool,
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
    erasure = erase_runs(
        LedgerContext(store),
        ErasureTarget(runs, user, cutoff),
        by=by,
        note=note,
        preview=not yes,
        keep_review_notes=keep_review_notes,
        progress=partial(progress, "Erasing" if yes else "Checking"),
    )
    if as_json:
        say_json(erasure)
    else:
        sample = run_labels(store, erasure["erased"][:MOST_RUNS])
        say_erasure(erasure, sample, of_user=bool(user), has_server=store.has_server)

    refused = [run for run in erasure["refused"] if not cutoff or run["cause"] == "damaged"]
    if refused:
        causes = ", ".join(dict.fromkeys(run["cause"] for run in refused))
        complain(f"cannot erase {counted(len(refused), 'run')}: {causes}")
    if scrub_error := erasure["scrub_error"]:
        complain(f"erased bytes may still be in the files: {scrub_error}; then erase again")
    return EXIT_ERROR if refused or scrub_error else 0


def say_erasure(
    erasure: Erasure, sample: list[RunLabel], *, of_user: bool, has_server: bool
) -> None:
    """Say what was erased and what was left. `sample` describes the first of the erased runs."""
    is_preview, erased = erasure["preview"], erasure["erased"]
    if erasure["older_than"]:
        say(f"Selected the runs with no event since {moment(erasure['older_than'])}.")
    if erased:
        verb = "Would erase" if is_preview else "Erased"
        say(f"{verb} the content, secret and user id of {counted(len(erased), 'run')}:", bold=True)
        table([["RUN", "LAST EVENT", "NAME"], *map(_cells, sample)], indent="  ")
        _say_rest(len(erased))
        why = f": {erasure['reason']}" if erasure["reason"] else ""
        paragraph(
            f"{'To be recorded' if is_preview else 'Recorded'} as by {erasure['by']}{why}"
            + beside(erasure["actor"])
        )
    elif erasure["already_erased"] or erasure["refused"]:
        say("No run would be erased." if is_preview else "No run was erased.")
    else:
        say("No run matches, so there is nothing to erase.")
    if earlier := erasure["already_erased"]:
        say(f"Already erased: {counted(len(earlier), 'run')}.")
    if noted := erasure["notes_kept"]:
        say(f"The review notes of {counted(len(noted), 'run')} stay.")
    if users := erasure["users_forgotten"]:
        paragraph(
            f"{'Would remove' if is_preview else 'Removed'} the secret of {counted(users, 'user')} "
            "with no other run, which starts their budgets afresh."
        )
    _say_refused(erasure["refused"])
    if of_user and erasure["refused"]:
        paragraph("The user's id and secret stay in the ledger until those runs are erased too.")
    if left := erasure["sub_runs_left"]:
        heading(f"Not selected, so left with their content: {counted(len(left), 'sub-run')}")
        _say_runs(left)
    if labelled := erasure["labelled_with_user"]:
        heading("The user's id stays for good in the name, route, source or tags of:")
        _say_runs(labelled)
    if others := erasure["mentioned_in"]:
        heading("The id also stands in these runs, which are not the user's and are left:")
        _say_runs([f"{run['id']}  {', '.join(run['places'])}" for run in others])
    if erased:
        say()
        server = ", and PostgreSQL's WAL and dead rows until it reuses them" if has_server else ""
        paragraph(
            "The events stay, with their names, tags, times and numbers. "
            f"Out of reach: backups, exported bundles and reports{server}."
        )
        if is_preview:
            say("Nothing changed. To erase, which cannot be undone, add --yes.")


def _cells(run: RunLabel) -> list[str]:
    at = run["last_event_at"]
    return [run["id"], moment(at) if at else "unknown", run["name"]]


def _say_refused(refused: Sequence[RefusedRun]) -> None:
    if refused:
        heading(f"Not erased: {counted(len(refused), 'run')}")
    for run in refused[:MOST_RUNS]:
        hold = ", and ".join(map(signed, run["holds"]))
        meaning, fix = _OBSTACLES[run["cause"]]
        paragraph(f"Run {run['id']} {meaning.format(hold)}", "  ")
        matters = [f" --matter {shlex.quote(each['matter'])}" for each in run["holds"]]
        for matter in matters if len(matters) > 1 else [""]:
            say(f"    {command_line(fix.format(run['id']) + matter)}")
    _say_rest(len(refused))


def _say_runs(run_ids: Sequence[str]) -> None:
    for run_id in run_ids[:MOST_RUNS]:
        say(f"  {run_id}")
    _say_rest(len(run_ids))


def _say_rest(count: int) -> None:
    if count > MOST_RUNS:
        say(f"  and {count - MOST_RUNS:,} more; --json has all")
