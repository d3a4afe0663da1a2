"""In a keyed run, hold a tool call back for a person, or start it on their word."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ledger.errors import ApprovalRejected, LedgerError
from ledger.gate import operations
from ledger.gate.calls import ToolCall
from ledger.gate.draft import Draft, Refused
from ledger.gate.handle import RunHandle, writer_of
from ledger.log.content import ContentReader
from ledger.log.json_value import JsonValue, to_json
from projections import events as ev
from projections import unrun_texts
from projections.approvals import Approval
from projections.requests import ProceedRequest
from projections.tool_charges import tool_request


class Question(NamedTuple):
    """What a person would be asked about a call."""

    arguments: JsonValue  # validated, with defaults
    schema: Mapping[str, Any]
    effect: ev.Effect
    why: str | None  # None where the tool's own rule asks nobody
    always: bool


class ApprovableCall(ToolCall):
    """A call that may need a person. Entering it raises `ApprovalNeeded` if it has to wait.

    The grant is used up by the event that starts the call, so no race or crash can use it twice.
    """

    approved: JsonValue | None = None
    """The arguments to run with, if it started on a grant."""

    def __init__(
        self,
        run: RunHandle,
        name: str,
        arguments: object,
        question: Question,
        answer: Approval | None = None,
    ) -> None:
        """With `answer`, the call is the one that it is about, and no model has asked again."""
        super().__init__(run, name, arguments)
        self._question, self._answer, self._asked = question, answer, self._arguments
        self._refusal: str | None = None

    def _open(self) -> None:
        super()._open()
        if self._refusal is not None:
            raise ApprovalRejected(self._refusal)

    def _start(self, draft: Draft) -> int:
        draft.require_live()
        self.approved, self._refusal, self._arguments = None, None, self._asked
        state, writer, name = draft.state, writer_of(self._run), self._name
        digest = draft.content.digest(self._question.arguments.data)
        asked = self._answer.requested.arguments if self._answer else digest
        answer = state.approval_state.answer_to(name, asked)
        if self._answer is not None and answer is None:
            raise LedgerError(f"the approved call of {name} has just been run by other code")
        if answer is None or answer.decided is None:
            if self._question.why is None and name not in state.approval_state.always:
                return super()._start(draft)
            return self._hold(draft, self._question.arguments, None)
        reader = ContentReader(writer.context.store, draft.run_id)
        others = writer.tools.unlike(name, self._asked, carried_only=self._answer is None)
        if not answer.is_granted:
            self._refusal = refusal_text(answer.decided, reader)
            if call := writer.tools.find(draft, name, self._asked, self._call_id, others):
                writer.tools.close_unrun(draft, call, self._refusal, "rejected")
            return 0
        approved = reader.exact(answer.arguments, "the approved arguments' record")
        if not answer.allows(name, answer.arguments, draft.at, state.limits.grant_ttl):
            return self._hold(draft, approved, answer, others)
        call = writer.tools.find(draft, name, self._asked, self._call_id, others)
        self.approved = self._arguments = approved
        return writer.tools.admit(
            draft, call, name, approved, self._step, approval=answer.requested.approval
        )

    def _hold(
        self,
        draft: Draft,
        arguments: JsonValue,
        expired: Approval | None,
        others: frozenset[int] = frozenset(),
    ) -> int:
        """Ask a person, and end the turn."""
        writer, name, question = writer_of(self._run), self._name, self._question
        if draft.state.started.key is None:
            raise LedgerError(
                f"{name} needs a person's approval, so it did not run, and run {draft.run_id} "
                "cannot wait for one; call it in a run with a key, as in book.run(..., key=chat_id)"
            )
        call = writer.tools.find(draft, name, self._asked, self._call_id, others)
        asked_as = self._call_id or (expired and expired.requested.asked_as)
        if call is None:
            # Nobody is asked to approve a call that a limit would then refuse.
            draft.check_or_halt(tool_request([name], writer.context.tool_prices_micros), arguments)
        else:
            draft.check_or_halt(ProceedRequest(), arguments)
            asked_as = draft.state.open_tools[call].started.asked_as
            writer.tools.close_unrun(draft, call, "it was held back for approval", "approval")
        approval_state, kept = draft.state.approval_state, draft.store_content(arguments)
        why = "its approval was not used within grant_ttl" if expired else question.why
        operations.close_held_calls(draft, "the turn ended while this call was in flight")
        draft.add(
            ev.ApprovalRequested(
                at=draft.at,
                step=operations.current_step(draft, self._step) or draft.state.steps,
                index=0,
                name=name,
                arguments=kept,
                effect=question.effect,
                reason=draft.store_content(
                    to_json(why or "it needed approval earlier in this run")
                ),
                approval=approval_state.approvals + 1,
                repeats=approval_state.repeated_by(name, kept),
                parameters=keep_schema(draft, question.schema),
                always=question.always,
                asked_as=asked_as,
            )
        )
        draft.add(ev.TurnEnded(at=draft.at, status="waiting"))
        raise Refused


def keep_schema(draft: Draft, schema: Mapping[str, Any]) -> str | None:
    return draft.store_content(to_json(schema)) if draft.state.started.rules >= 2 else None


def refusal_text(decided: ev.ApprovalDecided, content: ContentReader) -> str:
    return unrun_texts.refusal_text(decided, content.read(decided.note).value)
