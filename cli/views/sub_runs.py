"""The tree of a run's sub-runs."""

from cli.terminal import heading, table
from cli.views.formats import amount, amount_cell
from cli.views.runs import marked_cost, say_cost_marks, short_status
from ledger.queries.run.sub_runs import Tree


def say_tree(tree: Tree) -> None:
    heading("Sub-runs, each with only its own figures")
    rows = [["RUN", "STATUS", "CALLS", "COST", "NAME"]]
    for run in tree["runs"]:
        cost = "unknown" if run["status"] == "unreadable" else marked_cost(run)
        branch = "   " * (run["depth"] - 1) + "+- " if run["depth"] else ""
        calls, name = amount(run["model_calls"], "calls"), branch + (run["name"] or "")
        rows.append([run["id"], short_status(run), calls, cost, name])
    total = tree["total"]
    calls, cost = amount(total["model_calls"], "calls"), amount_cell(total["cost_micros"], "micros")
    table([*rows, ["total", "", calls, cost, ""]], right={2, 3}, indent="  ")
    say_cost_marks(tree["runs"])
