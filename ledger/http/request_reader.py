"""Read a request before it is sent: what it may cost, and the body that keeps it to its cap."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ledger.gate.writer import RunWriter
from ledger.http.bodies import parse_body
from ledger.prices import PriceQuery
from ledger.providers.base import Json, text
from ledger.providers.conversation import ConversationPosition
from ledger.providers.registry import format_for
from ledger.providers.token_estimate import ROUGH_METHOD, parts_of, rough_tokens
from projections.charges import output_cap
from projections.money import Rates
from projections.requests import ModelRequest
from projections.values import MAX_TOTAL, label

_LONG_CACHE = re.compile(rb'"ttl":\s*"1h"')


class RawRequest(NamedTuple):
    """A request, without its headers."""

    origin: str  # scheme, host and port
    host: str
    path: str
    content: bytes
    secrets: tuple[str, ...]  # its keys and its query, which an error message might repeat
    provider: str | None = None  # whose prices apply, if the user said


class RequestReader:
    """One request in its provider's format.

    `model_request` also sets `info`, `source`, `estimate` and `price_query`, unless `wire` is None.
    """

    def __init__(self, writer: RunWriter, sent: RawRequest) -> None:
        self._writer, self._sent = writer, sent
        body = parse_body(sent.content)
        self.body: Json = body if isinstance(body, dict) else {}
        self.position = ConversationPosition()
        self.wire = format_for(sent.path) if self.body else None

    def model_request(self) -> ModelRequest:
        """What the gate is asked to admit."""
        try:
            return self._opaque_request() if self.wire is None else self._read_request()
        except RecursionError:
            self.wire = None
            return self._opaque_request()

    def content(self, cap: int | None) -> bytes | None:
        """The body to send with this output cap, or None where the caller's own will do."""
        if self.wire is None:
            return None
        changes = self.wire.prepare(self.body, cap, self._sent.host)
        if all(self.body.get(key) == value for key, value in changes.items()):
            return None
        # Not `to_json`, which may give up exactness to be storable.
        sent = json.dumps(self.body | changes, ensure_ascii=False, separators=(",", ":"))
        return sent.encode(errors="backslashreplace")

    def _read_request(self) -> ModelRequest:
        assert self.wire is not None
        wire, sent, context = self.wire, self._sent, self._writer.context
        model = label(wire.model_name(self.body) or "(unnamed)")
        self.info = request_info = wire.read_request(self.body)
        self.position.follows = request_info.follows
        self.source = (sent.origin + sent.path, model)
        self.estimate = context.estimator.estimate(
            self.source, self.body, request_info, is_turn=wire.is_turn
        )
        tokens, method, unbounded, parts = self.estimate
        if wire.is_turn:
            self.position.parts = parts or frozenset(part for part, _ in parts_of(self.body))
        request = ModelRequest(
            model=model,
            input_tokens=tokens,
            input_method=method,
            output_cap=request_info.output_cap,
            least_output_cap=wire.least_output_cap,
            choices=request_info.choices,
            unbounded=unbounded,
        )
        output_tokens = (output_cap(request, self._writer.state.limits) or 0) * request_info.choices
        extras = used_extras(
            {
                **request_info.fees,
                "cache_write_1h": tokens if _LONG_CACHE.search(sent.content) else 0,
                "input_audio": tokens if b'"input_audio"' in sent.content else 0,
                "output_audio": output_tokens if self.body.get("audio") else 0,
            }
        )
        may_write_cache = wire.caches_unasked or b'"cache_control"' in sent.content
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
        return request.model_copy(update={"rates": rates, "extras": priced_extras(extras, rates)})

    def _opaque_request(self) -> ModelRequest:
        return ModelRequest(
            model=label(text(self.body.get("model")) or self._sent.path),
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
