"""Read a request before it is sent: what it may cost, and the body that keeps it to its cap."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ledger.gate.draft import Draft
from ledger.gate.operations import with_inherited_cap
from ledger.gate.sender import Sender
from ledger.gate.writer import RunWriter
from ledger.http import added_keys
from ledger.log.json_value import JsonValue
from ledger.log.prompt_sizes import keep_sizes
from ledger.prices import PriceQuery
from ledger.providers.base import Json, text
from ledger.providers.conversation import ConversationPosition
from ledger.providers.hosted_claude import INVOKE_PATH
from ledger.providers.registry import format_for
from ledger.providers.request_parser import write_body
from ledger.providers.token_estimate import (
    ROUGH_METHOD,
    Estimate,
    Prompt,
    estimate_alone,
    rough_tokens,
)
from projections.charges import Charge, output_cap
from projections.excess import can_teach, margin_for
from projections.money import Rates
from projections.requests import ModelRequest
from projections.rules import decide
from projections.values import MAX_TOTAL, label


class RawRequest(NamedTuple):
    """A request, without its headers."""

    origin: str  # scheme, host and port
    host: str
    path: str
    content: bytes
    secrets: tuple[str, ...]  # its keys and its query, which an error message might repeat
    provider: str | None = None  # whose prices apply, if the user said
    sender: Sender = Sender()


class RequestReader:
    """One request in its provider's format.

    Unless `wire` is None, `read` sets `info` and `source`, and `model_request` sets `price_query`.
    """

    def __init__(
        self, writer: RunWriter, sent: RawRequest, refusal: added_keys.Refusal | None = None
    ) -> None:
        self._writer, self._sent, self.refusal = writer, sent, refusal
        self._prompt: Prompt | None = None
        self._has_read_sizes = False
        self._estimates: dict[tuple[int, bool], Estimate] = {}
        self._changes: Json = {}
        self.provider = sent.provider
        self.body, self._marks = writer.history.parser.parse(sent.content)
        self.messages = self.body  # see `WireFormat.as_messages`
        self.position = ConversationPosition()
        self.wire = format_for(sent.path, self.body) if self.body else None

    def read(self) -> None:
        """Take the request apart. One that is nested too deeply for that is opaque."""
        if (wire := self.wire) is None:
            return
        try:
            self._model = label(wire.model_name(self.body) or "(unnamed)")
            self.info, self.messages = wire.read_request(self.body), wire.as_messages(self.body)
            if self._writer.wraps_up:  # tools that are off still add input, but earn no fees
                fees = wire.read_request(self.body | wire.tools_off(self.body) | {"tools": []}).fees
                self.info = self.info._replace(fees=fees)
            self.source = (self._sent.origin + self._sent.path, self._model)
            self.position.follows = self.info.follows
            if wire.is_conversation:
                server = self.source[0].removesuffix("/compact")
                self._prompt = Prompt((server, self._model), self.messages, self.info)
                self.position.parts = self._prompt.parts
            self._omitted = (
                wire.refused_keys(self.body, self._sent.host)
                | self._writer.history.refused_keys.get(self.source, frozenset())
                | (self.refusal.keys if self.refusal else frozenset())
            )
            self._estimate()  # it goes deeper than the rest
        except RecursionError:
            self.wire = self._prompt = None
            return
        query = PriceQuery(
            self._model, self.source[0], wire.catalogue, provider=self._sent.provider
        )
        self._writer.context.prices.load_for(query)
        self.provider = self._writer.context.prices.provider_of(query)

    def model_request(self, draft: Draft) -> ModelRequest:
        """What the gate is asked to admit.

        The ledger is asked about the prompt at a conversation's first call, and before a refusal.
        """
        if self.wire is None:
            return self._opaque_request()
        history, prompt = self._writer.history, self._prompt
        if prompt is None or history.estimator.has_seen_conversation(prompt):
            request = self._priced(draft, self._estimate())
            if prompt is None or not decide(
                draft.state, request, draft.at, draft.shared_state(request)
            ):
                return request
        if not self._has_read_sizes:
            history.read_sizes(prompt)
            self._has_read_sizes = True
        return self._priced(draft, self._estimate())

    def content(self, cap: int | None) -> bytes | None:
        """The body to send with this output cap, or None where the caller's own will do."""
        if self.wire is None:
            return None
        changes = added_keys.changes_for(self.wire, self.body, cap, self._sent.host, self._omitted)
        self._changes = changes
        if self._writer.wraps_up:
            changes = changes | self.wire.tools_off(self.body | changes)
        if all(self.body.get(key) == value for key, value in changes.items()):
            return None
        removed = {key for key, value in changes.items() if value is None}
        changed = {key: value for key, value in (self.body | changes).items() if key not in removed}
        return write_body(changed)

    def refusal_in(self, call: int, status: int, error: bytes) -> added_keys.Refusal | None:
        """The server's objection to keys that we added, if that is what this error is."""
        return added_keys.refusal_in(call, status, error, self.body, self._changes, self.refusal)

    def learn(self, draft: Draft, reply_id: str | None, reply: JsonValue, charge: Charge) -> None:
        """Keep what an answer shows, for this run's later requests and for other runs'."""
        history, prompt = self._writer.history, self._prompt
        if self.refusal is not None and self.refusal.is_lasting:
            refused = {self.source: self._omitted}
            draft.after_commit.append(partial(history.refused_keys.update, refused))
        if prompt is not None and can_teach(charge) and charge.input_tokens:
            sizes = history.estimator.sizes_to_keep(prompt, reply_id, reply.value(), charge)
            keep_sizes(self._writer.context.store, draft.rows, draft.run_id, sizes)
            draft.after_commit.append(partial(history.estimator.learn, prompt, charge, sizes))

    def _estimate(self) -> Estimate:
        estimator, with_other_runs = self._writer.history.estimator, self._has_read_sizes
        if (known := (estimator.version, with_other_runs)) not in self._estimates:
            self._estimates[known] = (
                estimate_alone(self._model, self.messages)
                if self._prompt is None
                else estimator.estimate(self._prompt, with_other_runs=with_other_runs)
            )
        return self._estimates[known]

    def _priced(self, draft: Draft, estimate: Estimate) -> ModelRequest:
        assert self.wire is not None
        wire, sent, context = self.wire, self._sent, self._writer.context
        model, request_info, (tokens, method, unbounded) = self._model, self.info, estimate
        request = ModelRequest(
            model=model,
            input_tokens=tokens,
            input_method=method,
            output_cap=request_info.output_cap,
            least_output_cap=wire.least_output_cap,
            choices=request_info.choices,
            resends=self.refusal.call if self.refusal else None,
        )
        request = with_inherited_cap(draft.state, request)
        # A wrap-up always has a cap, though how high is not known yet.
        cap = output_cap(request, draft.state.limits)
        wanted = wire.prepare(self.body, cap or 1 if draft.wraps_up else cap, sent.host)
        omitted = added_keys.among(wanted, self.body) & self._omitted
        unbounded |= added_keys.may_lose_cap(wire, omitted, self._omitted)
        request = request.model_copy(
            update={"unbounded": unbounded, "omitted_keys": tuple(sorted(omitted))}
        )
        output_tokens = (output_cap(request, self._writer.state.limits) or 0) * request_info.choices
        extras = used_extras(
            {
                **request_info.fees,
                "cache_write_1h": tokens if "long_cache" in self._marks else 0,
                "input_audio": tokens if "audio" in self._marks else 0,
                "output_audio": output_tokens if self.body.get("audio") else 0,
                **{f"input_{kind}": tokens for kind in request_info.input_media},
                **{f"output_{kind}": output_tokens for kind in request_info.output_media},
            }
        )
        may_write_cache = wire.caches_unasked or "cache" in self._marks
        self.price_query = PriceQuery(
            model,
            self.source[0],
            wire.catalogue,
            request_info.variant,
            may_write_cache,
            extras,
            sent.provider,
        )
        rates = context.prices.held(
            self.price_query, MAX_TOTAL if unbounded else tokens, context.now()
        )
        request = request.model_copy(
            update={"rates": rates, "extras": priced_extras(extras, rates)}
        )
        if draft.state.started.rules < 2:
            return request
        excesses = [*self._writer.history.earlier_excesses(model), *draft.state.excesses]
        return request.model_copy(update={"margin": margin_for(request, excesses)})

    def _opaque_request(self) -> ModelRequest:
        invoked = INVOKE_PATH.search(self._sent.path)
        named = invoked["model"] if invoked else text(self.body.get("model"))
        return ModelRequest(
            model=label(named or self._sent.path),
            input_tokens=rough_tokens(len(self._sent.content)),
            input_method=ROUGH_METHOD,
            unbounded=True,
            opaque=True,
        )


def used_extras(extras: Mapping[str, int]) -> dict[str, int]:
    # Some providers charge a fee for each request.
    return {unit: count for unit, count in extras.items() if count} | {"requests": 1}


def priced_extras(extras: Mapping[str, int], rates: Rates | None) -> dict[str, int]:
    return {unit: count for unit, count in extras.items() if rates and unit in rates.extras}
