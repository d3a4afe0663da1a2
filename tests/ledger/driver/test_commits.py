"""Outcomes share a commit with the next request, but never wait while other code runs."""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator

from ledger import Budget, Call, Driver, Ledger, Limits, Model, StoreUnavailable, ToolAgent, tool
from ledger.driver.toolbox import Toolbox
from ledger.gate import operations
from tests.conftest import PRICES
from tests.ledger.driver.scene import logged, only_run, scripted
from tests.support.eventually import eventually
from tests.support.ledger_reader import events_of, rows
from tests.support.provider import chat_reply
from tests.support.raw_sql import writers_held

ASK = ["tool.finished", "step.finished", "step.started", "model.dispatched"]
USE = ["model.completed", "decision.made", "policy.decided", "tool.started"]


def look(page: int) -> str:
    return f"page {page}"


@pytest.fixture
def commits(book, monkeypatch):
    made, store = [], book._context.store
    append = store.append

    def noting(records, *rest, **options):
        made.append([record.type for record in records])
        return append(records, *rest, **options)

    monkeypatch.setattr(store, "append", noting)
    return made


@pytest.fixture
def drive(book, provider):
    """The model asks for three tool calls, one in each step, and then answers."""
    replies = [chat_reply(tools=[(f"c{page}", "look", {"page": page})]) for page in range(3)]
    provider.answers(*replies, chat_reply())

    def drive(limits=None, agent=None, function=look, **options):
        model = Model("house", base_url=provider.url, api_key="fake", max_output_tokens=50)
        driver = Driver(book, agent or ToolAgent(), [function], model=model, **options)
        return driver.run("reading", "goal", limits)

    return drive


def test_a_step_of_the_ready_agent_is_two_commits(drive, commits):
    assert drive().status == "completed"
    assert commits[1:8] == [ASK[2:], USE, ASK, USE, ASK, USE, ASK]


@pytest.mark.parametrize(
    "unusable",
    [{"content": ""}, {"tools": [("c1", "nothing", {})]}, {"tools": [("c1", "look", {})]}],
    ids=["empty", "unknown tool", "bad arguments"],
)
def test_a_reply_that_starts_no_tool_still_sizes_the_next_request(db, provider, drive, unusable):
    provider.answers(chat_reply(**unusable), chat_reply())
    _, second = logged(db, drive().run_id, "model.dispatched")
    assert second.request.input_method == "anchored"


def test_a_step_without_a_model_is_two_commits(book, db, commits):
    Driver(book, scripted(*(Call("look", {"page": n}) for n in range(2))), [look]).run("r", "goal")
    assert commits[2:6] == [USE[1:], ASK[:3]] * 2


@pytest.mark.parametrize(
    ("code", "commits_a_step"),
    [("provider", 2), ("tool", 2), ("policy", 3), ("validator", 3), ("rule", 3), ("agent", 4)],
)
def test_other_code_finds_every_outcome_in_the_log(
    db, provider, drive, commits, code, commits_a_step
):
    ran, seen = [], []

    def spy(value=None):
        kinds = [event.type for event in events_of(db, only_run(db))]
        replies = len(provider.requests) - (code == "provider")
        unwritten = replies - kinds.count(USE[0]), len(ran) - kinds.count(ASK[0])
        seen.append(unwritten)
        return value

    class Subclass(ToolAgent):
        def __call__(self, turn):
            return spy(super().__call__(spy(turn)))

    page_type = Annotated[int, AfterValidator(spy)] if code == "validator" else int

    @tool(needs_approval=(lambda arguments: spy(False)) if code == "rule" else False)
    def look(page: page_type) -> int:
        ran.append(spy(page) if code == "tool" else page)
        return page

    if code == "provider":
        script = provider.script
        provider.script = lambda request: script(spy(request))
    outcome = drive(
        agent=Subclass() if code == "agent" else None,
        function=look,
        policy=(lambda proposal: spy(proposal.allow())) if code == "policy" else None,
    )

    assert (outcome.status, len(seen) >= 3, set(seen)) == ("completed", True, {(0, 0)})
    first, second, _ = (n for n, kinds in enumerate(commits) if "tool.started" in kinds)
    assert second - first == commits_a_step


@pytest.mark.parametrize(
    ("limits", "replies", "results"),
    [
        (Limits(max_steps=2), 2, 2),
        (Limits(max_model_calls=2), 2, 2),
        (Limits(max_tool_calls=1), 2, 1),
    ],
)
def test_an_outcome_is_booked_when_the_next_request_is_refused(
    db, provider, drive, limits, replies, results
):
    assert drive(limits).status == "halted"
    assert len(provider.requests) == replies
    assert rows(db, "SELECT basis FROM model_calls") == [("reported",)] * replies
    assert rows(db, "SELECT outcome FROM tool_calls") == [("tool_result",)] * results


@pytest.mark.parametrize(
    "step",
    ["ledger.gate.operations.dispatch", "ledger.driver.operations.start_tools"],
)
def test_an_outcome_is_booked_when_ctrl_c_stops_the_next_request(
    db, provider, drive, monkeypatch, step
):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    def look(page: int) -> None:
        monkeypatch.setattr(step, interrupted)

    with pytest.raises(KeyboardInterrupt):
        drive(function=look)
    assert rows(db, "SELECT basis FROM model_calls") == [("reported",)] * len(provider.requests)
    assert rows(db, "SELECT outcome FROM tool_calls") == [("tool_result",)]


@pytest.mark.parametrize("agent", [ToolAgent(), scripted(Call("look", {"page": 1}))])
def test_a_result_is_booked_when_a_signal_handler_exits_during_its_commit(
    db, drive, monkeypatch, agent
):
    def exit_once(*arguments, **options):
        monkeypatch.setattr(operations, "start_step", start_step)
        raise SystemExit

    def look(page: int) -> None:
        monkeypatch.setattr(operations, "start_step", exit_once)

    start_step = operations.start_step
    with pytest.raises(SystemExit):
        drive(agent=agent, function=look)
    assert rows(db, "SELECT outcome FROM tool_calls") == [("tool_result",)]


@pytest.mark.parametrize("during", ["tool", "model call"])
def test_an_outcome_outlasts_an_outage_of_the_commit_that_it_shares(
    book, db, provider, drive, monkeypatch, during
):
    def stall(reply=None):
        book._context.store.timeout_seconds = 0.1
        outage.enter_context(writers_held(db))
        return reply

    def look(page: int) -> None:
        stall()

    monkeypatch.setattr("ledger.driver.driver.GRACE_SECONDS", 0.05)
    if during == "model call":
        script = provider.script
        provider.script = lambda request: stall(script(request))
    with ExitStack() as outage, pytest.raises(StoreUnavailable):
        drive(function=look)

    eventually(lambda: rows(db, "SELECT basis FROM model_calls"), [("reported",)])
    results = [("tool_result",)] * (during == "tool")
    eventually(lambda: rows(db, "SELECT outcome FROM tool_calls"), results)
    assert len(provider.requests) == 1


def test_a_budget_counts_a_reply_before_the_paid_tool_in_its_commit(db, provider):
    provider.answers(chat_reply(tools=[("c1", "look", {"page": 1})]))
    model = Model("house", base_url=provider.url, api_key="fake", max_output_tokens=50)
    with Ledger(db, prices=PRICES, tool_prices={"look": "0.01"}) as book:
        book.set_budget(Budget("all", max_cost="0.02", window="1h"))
        outcome = Driver(book, ToolAgent(), [look], model=model).run("reading", "goal")

    [halt] = logged(db, outcome.run_id, "limit.exceeded")
    assert (outcome.reason, halt.settled, halt.held) == ("limit_shared_cost", 200 + 10_000 + 200, 0)


class Colour(Enum):
    RED = "red"


class Plain(BaseModel):
    type: Literal["a", "b"]
    colours: dict[str, list[Colour]] | None = None


class Validated(BaseModel):
    metadata: int
    _check = field_validator("metadata")(lambda value: value)


class Prepared(BaseModel):
    def model_post_init(self, context):
        pass


@dataclass
class Finished:
    def __post_init__(self):
        pass


@pytest.mark.parametrize(
    ("hint", "is_alone"),
    [
        (Annotated[int, Field(gt=0, description="a page")], True),
        (list[Plain], True),
        (list[Validated], False),
        (Prepared | None, False),
        (Finished, False),
        (Annotated[list, Field(default_factory=lambda: [1])], False),
    ],
)
def test_code_in_a_parameters_type_is_found(hint, is_alone):
    def work(value: hint): ...

    assert Toolbox([work]).checks_alone("work") is is_alone
