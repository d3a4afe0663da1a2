"""Replay a driven run: ask its agent and its policy again, wherever the driver asked them."""

from ledger.driver.agent import Agent, DriverConfig
from ledger.driver.decisions import Call, Complete, Fail
from ledger.driver.executor import Executor
from ledger.driver.model import Model
from ledger.driver.policy import Proposal
from ledger.driver.progress import Progress, read_progress
from ledger.driver.toolbox import InvalidDecision, Toolbox
from ledger.gate.call_results import RecordedError
from ledger.gate.run import Run
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.providers.base import Json, objects
from ledger.providers.registry import PROVIDERS
from ledger.replay.matcher import End, Runaway
from ledger.replay.playback import Playback
from ledger.replay.recorded_run import Recording, stretches
from projections import events as ev
from projections.calls import Entry

_Verdict = ev.PolicyDecided | ev.DecisionInvalid
_WORDED_BY_THE_AGENT = ("model", "messages", "system", "tools", "contents", "systemInstruction")


def replay_driven(
    playback: Playback, run: Run, config: DriverConfig, *, checks_policy: bool
) -> int:
    """Return how many calls were skipped. The playback's matcher holds any divergence."""
    recording, executor, skipped = playback.recording, Executor(), 0
    whole = read_progress((event for _, event in recording.entries), recording.content)
    steps = [*whole.steps, *([whole.current.closed()] if whole.current else [])]
    step, is_decided = 0, True
    asked, edited = (0, 0), dict[tuple[int, int], JsonValue]()  # by step and place
    for stretch in stretches(recording.entries):
        first, last = stretch[0], stretch[-1]
        if isinstance(first.event, ev.StepStarted):
            step, is_decided = first.event.step, False
        progress = Progress(whole.goal, whole.steps[: max(0, step - 1)])
        decision = None if is_decided else next(filter(_is_decision, stretch), None)
        calls = [call for call in recording.calls if first.version <= call.began <= last.version]
        is_last = last.version == recording.entries[-1].version
        end: End = "halt" if any(call.halts for call in calls) else "own"
        recorded = _recorded(recording, decision)
        if end == "own" and not is_decided and recorded is None:
            end = "cut"
        place = (step, (decision or last).version)
        matcher = playback.load(calls, end, place, is_last=is_last)

        if not is_decided:
            replayed = _decide(config, executor, run, progress)
            if recorded is None or not _same(recorded, replayed):
                matcher.expect_no_more(replayed)
                if recorded is not None:
                    matcher.differ(place, "the agent's decision differs", recorded, replayed)
            is_decided = recorded is not None
        for version, event in stretch if checks_policy else ():
            if isinstance(event, ev.ApprovalRequested):
                asked = event.step, event.index
            elif isinstance(event, ev.ApprovalDecided) and event.arguments:
                edited[asked] = recording.exact(event.arguments)
            elif isinstance(event, _Verdict) and (index := event.index) is not None:
                recorded = _recorded_verdict(recording, event)
                call, edit = steps[step - 1].calls[index], edited.get((step, index))
                replayed = _verdict(config, executor, call, edit, progress)
                if not _same(recorded, replayed):
                    matcher.differ(
                        (step, version), "the policy's verdict differs", recorded, replayed
                    )
        if checks_policy or decision is not None:
            matcher.expect_no_more({"status": "the step is over"})
        skipped += matcher.skipped_calls
        if matcher.has_failed:
            break
    return skipped


def config_for_agent(agent: Agent, recording: Recording) -> DriverConfig:
    """Without its driver, an agent gets the model and the tools that the requests show."""
    calls = [call for call in recording.calls if call.kind == "model" and call.inside is None]
    toolbox, shared, declared = Toolbox(()), None, list[Json]()
    for call in calls:
        body = recording.asked(call).value
        declared = declared or objects(body.get("tools"))
        shared = {k: v for k, v in body.items() if shared is None or shared.get(k) == v}
    if shared is None:
        return DriverConfig(agent, toolbox, Proposal.by_effect, None)
    first = recording.asked(calls[0]).value
    replies = (recording.exact(getattr(c.outcome, "reply", None)).value() for c in calls)
    reply = next(filter(None, replies), None)
    known = (p for p in PROVIDERS.values() if p.recognises(first | {"tools": declared}, reply))
    provider = next(known, PROVIDERS["openai"])
    toolbox.schemas = tuple(provider.read_tools(declared))
    settings = {key: value for key, value in shared.items() if key not in _WORDED_BY_THE_AGENT}
    model = Model(
        str(first.get("model") or calls[0].model),
        api=provider.name,
        base_url="http://127.0.0.1",
        settings=settings,
    )
    return DriverConfig(agent, toolbox, Proposal.by_effect, model)


def _is_decision(entry: Entry) -> bool:
    return isinstance(entry.event, ev.DecisionMade | ev.DecisionInvalid | ev.RunFinished)


def _recorded(recording: Recording, decision: Entry | None) -> Json | None:
    """None where the agent was stopped before its decision was written."""
    match decision and decision.event:
        case ev.DecisionMade(calls=calls):
            return {"calls": recording.exact(calls).value()}
        case ev.DecisionInvalid(detail=detail):
            return {"invalid": recording.exact(detail).value()}
        case ev.RunFinished(status="completed" | "failed") if not recording.is_cut_short:
            return recording.ending()
    return None


def _decide(config: DriverConfig, executor: Executor, run: Run, progress: Progress) -> Json:
    try:
        decision, _ = config.decide(executor, run, progress)
    except InvalidDecision as error:
        return {"invalid": str(error)}
    except (Exception, SystemExit, Runaway) as error:
        return {"status": "failed", "reason": "agent_error", "error": error_text(error)}
    if isinstance(decision, Complete):
        return {"status": "completed", "result": to_json(decision.result).value()}
    if isinstance(decision, Fail):
        said = RecordedError.of(decision.reason).text.value()
        return {"status": "failed", "reason": "goal_failed", "error": said}
    return {"calls": [vars(call) for call in decision]}


def _recorded_verdict(recording: Recording, event: _Verdict) -> Json:
    if isinstance(event, ev.DecisionInvalid):
        return {"invalid": recording.exact(event.detail).value()}
    return {
        "tool": event.name,
        "arguments": recording.exact(event.arguments, "the arguments").value(),
        "effect": event.effect,
        "decision": event.decision,
        "reason": recording.exact(event.reason, "the policy's reason").value() or "",
    }


def _verdict(
    config: DriverConfig, executor: Executor, call: Call, edit: JsonValue | None, progress: Progress
) -> Json:
    try:
        toolbox = config.toolbox
        checked = toolbox.check_as_edited(call.tool, edit) if edit else toolbox.check(call)
    except InvalidDecision as error:
        return {"invalid": str(error)}
    return {
        "tool": checked.spec.name,
        "arguments": checked.arguments.value(),
        "effect": checked.spec.effect,
        **config.judge(executor, checked, progress)._asdict(),
    }


def _same(recorded: Json, replayed: Json) -> bool:
    # Not `==`, to which True is 1.
    return to_json(recorded, sort_keys=True).data == to_json(replayed, sort_keys=True).data
