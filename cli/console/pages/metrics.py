"""`/metrics`, in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from aiohttp import web
from prometheus_client import Metric, generate_latest

from cli.console.routes import Route
from cli.console.visit import Problem, Visit
from ledger.queries.metrics import Label, Metrics, read_metrics
from ledger.queries.rows import SPEND_PARTS

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MICROS = 1_000_000
_MAX_WAIT_SECONDS = 8  # Prometheus gives up after 10

Samples = Iterable[tuple[Mapping[str, str], float]]


class _Scrape(NamedTuple):
    """A collector, as prometheus_client calls it."""

    metrics: Metrics
    now: datetime

    def collect(self) -> Iterator[Metric]:
        yield from _of_runs(self.metrics)
        yield from _of_spend(self.metrics)
        yield from _of_shared_limits(self.metrics)
        yield from _of_webhooks(self.metrics)
        waiting, at = self.metrics["waiting_since"], self.metrics["at"]
        yield _family("approvals_waiting", "Requests that wait for a person.", [({}, len(waiting))])
        yield _family(
            "oldest_approval_age_seconds",
            "How long the oldest of them has waited, or 0.",
            [({}, _seconds(min(waiting, default=at), at))],
        )
        yield _family(
            "metrics_age_seconds",
            "How long ago these figures were read from the ledger.",
            [({}, _seconds(at, self.now))],
        )


def scrape(visit: Visit) -> web.Response:
    kept, now = visit.jobs.kept_answers, visit.context.now
    if (answer := kept.get_or_wait("metrics", now(), read_metrics, _MAX_WAIT_SECONDS)) is None:
        raise Problem(503, "the ledger is still being added up; scrape again in a moment")
    body = generate_latest(_Scrape(answer.value, now()))
    return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})


def _of_runs(metrics: Metrics) -> Iterator[Metric]:
    runs = metrics["runs"].items()
    yield _family(
        "runs",
        "Runs, by their status now.",
        ((_labels("name", name, status=status), count) for (name, status), count in runs),
    )
    yield _family(
        "halts_total",
        "Halts, with those of single turns and those that were lifted.",
        (({"reason": reason}, count) for reason, count in metrics["halts"].items()),
    )


def _of_spend(metrics: Metrics) -> Iterator[Metric]:
    cost, reported = metrics["cost"].items(), metrics["reported"].items()
    yield _family(
        "spend_dollars",
        "All spend that has a price, as corrected, by how sure it is.",
        (
            (_labels("model", model, basis=part.removesuffix("_micros")), figures[part] / _MICROS)
            for model, figures in cost
            for part in SPEND_PARTS
        ),
    )
    yield _family(
        "last_hour_dollars",
        "What the calls that ended in the last hour cost, without imported ones.",
        (({"basis": basis}, each / _MICROS) for basis, each in metrics["last_hour_micros"].items()),
    )
    yield _family(
        "unpriced_calls",
        "Calls with no price, whose cost is in no figure.",
        ((_labels("model", model), figures["unpriced_calls"]) for model, figures in cost),
    )
    yield _family(
        "tokens",
        "All tokens, with those that are held or estimated. Absent where unknown.",
        (
            (_labels("model", model, kind=kind), count)
            for model, figures in cost
            for kind, count in (
                ("input", figures["input_tokens"]),
                ("output", figures["output_tokens"]),
            )
            if count is not None
        ),
    )
    yield _family(
        "model_calls_total",
        "Attempts at model calls.",
        ((_labels("model", model), counts["calls"]) for model, counts in reported),
    )
    yield _family(
        "reported_dollars_total",
        "The cost of reported usage, at the prices that it was first booked at.",
        ((_labels("model", model), counts["cost_micros"] / _MICROS) for model, counts in reported),
    )
    yield _family(
        "reported_tokens_total",
        "Tokens that providers reported. The cached input is part of the input.",
        (
            (_labels("model", model, kind=kind), counts[f"{kind}_tokens"])
            for model, counts in reported
            for kind in ("input", "cached_input", "output")
        ),
    )


def _of_shared_limits(metrics: Metrics) -> Iterator[Metric]:
    for unit, gauges, scale in (
        ("dollars", metrics["budget_micros"], _MICROS),
        ("runs", metrics["budget_runs"], 1),
    ):
        yield _family(
            f"budget_used_{unit}",
            "What a budget's window holds, for its fullest key.",
            (({"budget": gauge["budget"]}, gauge["used"] / scale) for gauge in gauges),
        )
        yield _family(
            f"budget_limit_{unit}",
            "The limit for that key.",
            (({"budget": gauge["budget"]}, gauge["limit"] / scale) for gauge in gauges),
        )
    if (breaker := metrics["breaker"]) is not None:
        is_open = breaker["state"] == "open"
        yield _family("breaker_open", "1 while the breaker refuses new runs.", [({}, is_open)])


def _of_webhooks(metrics: Metrics) -> Iterator[Metric]:
    webhooks = metrics["webhooks"]
    yield _family(
        "webhook_ok",
        "0 while a webhook has messages that failed or are overdue.",
        (({"webhook": each["name"]}, each["state"] == "ok") for each in webhooks),
    )
    yield _family(
        "webhook_undelivered",
        "Messages that wait for a webhook, or were given up.",
        (({"webhook": each["name"]}, each["waiting"] + each["given_up"]) for each in webhooks),
    )


def _family(name: str, meaning: str, samples: Samples) -> Metric:
    name = f"haltledger_{name}"
    kind = "counter" if name.endswith("_total") else "gauge"
    family = Metric(name.removesuffix("_total"), meaning, kind)
    for labels, value in samples:
        family.add_sample(name, dict(labels), value)
    return family


def _labels(key: str, label: Label, **others: str) -> dict[str, str]:
    return {key: label.value, **others} | ({} if label.after is None else {"after": label.after})


def _seconds(start: datetime, end: datetime) -> float:
    return max(0, (end - start).total_seconds())


ROUTES = [Route("GET", "/metrics", "view", scrape)]
