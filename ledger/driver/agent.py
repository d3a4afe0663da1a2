"""What an agent is given, and how its answer and its policy's are read."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ledger.driver.decisions import Call, Complete, Decision, Fail, PastStep
from ledger.driver.executor import Executor
from ledger.driver.model import NO_SHORTCUTS, AccountedModel, Model, Shortcuts
from ledger.driver.policy import Policy, Proposal, Verdict
from ledger.driver.progress import Progress
from ledger.driver.toolbox import CheckedCall, InvalidDecision, Toolbox
from ledger.gate.calls import ModelCall
from ledger.gate.run import Run
from ledger.log.json_value import error_text, to_json
from ledger.providers.provider import ToolSchema
from ledger.tools.approved import why_a_person


@dataclass(frozen=True)
class Turn:
    """All that an agent knows. It is the same in whichever process resumes the run."""

    run_id: str  # to give as the `parent` of a sub-run
    goal: Any
    steps: tuple[PastStep, ...]
    tools: tuple[ToolSchema, ...]
    model: AccountedModel
    # The run's own, for a model that no client or `Model` reaches.
    model_call: Callable[..., ModelCall]


Agent = Callable[[Turn], Decision | Awaitable[Decision]]


@dataclass(frozen=True)
class DriverConfig:
    """The application's code that a driver calls."""

    agent: Agent
    toolbox: Toolbox
    policy: Policy
    model: Model | None

    def decide(
        self, executor: Executor, run: Run, progress: Progress, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> tuple[tuple[Call, ...] | Complete | Fail, Any]:
        """The agent's decision, and the model's message behind it. Raises `InvalidDecision`."""
        model = AccountedModel(self.model, run, executor, shortcuts)
        turn = Turn(
            run.id,
            progress.goal,
            tuple(progress.steps),
            self.toolbox.schemas,
            model,
            run.model_call,
        )
        decision = executor.call(self.agent, turn)
        if isinstance(decision, Complete | Fail):
            return decision, None
        calls = decision if isinstance(decision, list | tuple) else [decision]
        if not calls or not all(isinstance(c, Call) and isinstance(c.tool, str) for c in calls):
            raise InvalidDecision(
                f"the decision was a {type(decision).__name__} that holds no usable calls; "
                "give a Call with a tool's name, a list of them, Complete or Fail"
            )
        # Through JSON, so that the agent later sees just what a resumed one would.
        kept = to_json([[vars(call) for call in calls], model.last_message])
        if not kept.exact:
            raise InvalidDecision(
                "a call's arguments are no JSON values, or are nested too deep; give plain values"
            )
        plain, message = kept.value()
        return tuple(Call(**call) for call in plain), message

    def judges_alone(self, call: Call) -> bool:
        """Whether checking and judging this call runs none of the application's code."""
        return self.policy is Proposal.by_effect and self.toolbox.checks_alone(call.tool)

    def judge(self, executor: Executor, call: CheckedCall, progress: Progress) -> Verdict:
        """Ask the policy about one call. A policy that fails denies it."""
        spec, steps = call.spec, tuple(progress.steps)
        proposal = Proposal(spec.name, call.arguments.value(), spec.effect, progress.goal, steps)
        try:
            verdict = executor.call(self.policy, proposal)
        except Exception as error:
            return proposal.deny(f"the policy raised {error_text(error)}")
        if not isinstance(verdict, Verdict):
            return proposal.deny(f"the policy returned {type(verdict).__name__}, not a verdict")
        if verdict.decision == "allow" and (why := why_a_person(spec, call.arguments)):
            return proposal.require_approval(why)
        return verdict._replace(reason=error_text(verdict.reason))
