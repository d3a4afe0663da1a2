"""The totals in the `result` lines of `claude -p --output-format stream-json`."""

from ledger.catalogue.names import without_context_size
from ledger.importers.formats.json_node import Node
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.totals import check_totals

_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MODEL_INPUT = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


def fit_to_results(run: SourceRun, results: list[Node]) -> None:
    """A streamed line has the output count of its reply's start. Only the totals have the rest."""
    parts: list[tuple[list[SourceStep], int, int]] = []
    by_model = results[-1]["modelUsage"]  # of the whole session, where `usage` is of one turn
    if isinstance(by_model.value, dict) and by_model.value:
        for model in by_model.value:
            own = [by_model[model]]
            steps = [step for step in run.steps if step.model == without_context_size(model)]
            parts.append((steps, _sum(own, *_MODEL_INPUT), _sum(own, "outputTokens")))
    else:
        turns = [result["usage"] for result in results]
        parts.append((run.steps, _sum(turns, *_INPUT), _sum(turns, "output_tokens")))
    for steps, input_tokens, output_tokens in parts:
        has_all_calls = steps and input_tokens == sum(step.input_tokens or 0 for step in steps)
        if has_all_calls and (rest := output_tokens - sum(s.output_tokens or 0 for s in steps)) > 0:
            steps[-1].output_tokens = (steps[-1].output_tokens or 0) + rest
            run.meets_totals = True
            run.warn("only its totals have the whole output, so a last step bears what was missing")
    check_totals(
        run,
        input_tokens=sum(part[1] for part in parts),
        output_tokens=sum(part[2] for part in parts),
    )


def _sum(usages: list[Node], *names: str) -> int:
    return sum(usage[name].count() or 0 for usage in usages for name in names)
