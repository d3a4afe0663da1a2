"""A model that the driver calls itself, over the same transport as a wrapped client."""

import asyncio
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count
from time import sleep
from typing import Any, NamedTuple

import httpx2

from ledger.background.outcomes import PendingOutcome
from ledger.driver.decisions import Call
from ledger.driver.executor import Executor
from ledger.driver.toolbox import InvalidDecision
from ledger.gate.handle import RunHandle, writer_of
from ledger.gate.scope import Scope, callers_step, set_scope
from ledger.http.guard import Guard
from ledger.http.retries import RETRIES_EXTENSION, Retries
from ledger.http.transport import CARRY_EXTENSION
from ledger.http.wrap import guard_http_client
from ledger.log.json_value import JsonValue, to_json
from ledger.providers.base import Json, parsed_arguments
from ledger.providers.provider import Provider, ToolSchema
from ledger.providers.registry import PROVIDERS, format_for
from ledger.tools.decorator import Duration
from projections.durations import MILLISECOND, parse_duration
from projections.values import suggest

_LONGEST_BACKOFF_MS = 3_600_000
_QUOTED_ERROR_CHARS = 500


class Shortcuts(NamedTuple):
    """What is safe only if the driver's own agent is the one that asks."""

    # Takes a reply that is not yet durable when `ask` returns, and sees that it is written.
    carry: Callable[[PendingOutcome], None] | None = None
    encode: Callable[[Json], JsonValue] = to_json


NO_SHORTCUTS = Shortcuts()


@dataclass(frozen=True)
class Answer:
    """A model's reply. `calls` can be returned as the agent's decision."""

    text: str
    calls: list[Call]
    was_cut: bool  # it ran into its output cap
    message: Any
    body: Json


@dataclass(frozen=True, repr=False)  # it holds a key
class _Endpoint:
    """A `Model`'s arguments, checked and ready to use."""

    provider: Provider
    url: httpx2.URL
    key: str
    client: httpx2.Client
    retries: Retries
    settings: Json
    output_cap: int | None
    timeout_seconds: float | None


class _ScheduledRetry:
    """Hears from the transport whether an attempt is to be retried, and after what wait."""

    wait_ms: int | None = None

    def schedule(self, wait_ms: int) -> None:
        self.wait_ms = wait_ms


class Model:
    """An endpoint, and how to retry it. `settings` are added to each request's body.

    The address and key default to the variables that the provider's own SDK reads.
    """

    def __init__(
        self,
        name: str,
        *,
        api: str = "openai",
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int | None = None,
        settings: Mapping[str, object] | None = None,
        timeout: Duration = "10m",
        max_retries: int = 0,
        backoff: Duration = "1s",
        max_retry_after: Duration = "1m",
    ) -> None:
        if api not in PROVIDERS:
            raise ValueError(f"{api!r} is no api; {suggest(api, PROVIDERS)}")
        for what, number in (
            ("max_retries", max_retries),
            ("max_output_tokens", max_output_tokens or 0),
        ):
            if type(number) is not int or number < 0:
                raise ValueError(f"{what} is {number!r}; give a whole number of 0 or more")
        self.name = name
        provider = PROVIDERS[api]
        base_url = base_url or os.environ.get(provider.url_variable)
        url = httpx2.URL(provider.url(base_url, provider.chat_path(name)))
        if url.scheme not in ("http", "https"):
            raise ValueError(f"the address of {name} must begin with http:// or https://")
        # An HTTP client would quote a malformed key in its error, and that would be recorded.
        key = (api_key or os.environ.get(provider.key_variable, "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError(
                f"the key of {name} holds a character that no header can; copy it again"
            )
        retries = Retries(
            made=0,
            allowed=max_retries,
            backoff_ms=parse_duration(backoff) // MILLISECOND,
            are_ours=True,
            max_retry_after_ms=parse_duration(max_retry_after) // MILLISECOND,
        )
        plain = httpx2.Client(headers=provider.headers(key))
        self._endpoint = _Endpoint(
            provider=provider,
            url=url,
            key=key,
            client=guard_http_client(plain, Guard(httpx2)),
            retries=retries,
            settings=dict(settings or {}),
            output_cap=max_output_tokens or None,
            timeout_seconds=parse_duration(timeout).total_seconds() or None,
        )
        weakref.finalize(self, plain.close)


class AccountedModel:
    """The driver's model, bound to one step of one run."""

    def __init__(
        self,
        model: Model | None,
        run: RunHandle,
        executor: Executor | None = None,
        shortcuts: Shortcuts = NO_SHORTCUTS,
    ) -> None:
        self._shortcuts = shortcuts
        self._given, self._scope = model, Scope(run, callers_step(run))
        self._executor = executor or Executor()
        self.last_message: Any = None

    @property
    def provider(self) -> Provider:
        return self._endpoint.provider

    def ask(
        self,
        messages: str | Sequence[Json],
        *,
        tools: Sequence[ToolSchema] = (),
        deadline: Duration | datetime | None = None,
        **settings: object,
    ) -> Answer:
        """Send one request, with its retries. No retry waits past `deadline`."""
        endpoint, writer = self._endpoint, writer_of(self._scope.run)
        if deadline is not None and not isinstance(deadline, datetime):
            deadline = writer.context.now() + parse_duration(deadline)
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        body = self.provider.request(self._model.name, list(listed), tools)
        body |= endpoint.settings | settings
        wire = format_for(endpoint.url.path)
        assert wire is not None
        if wire.read_request(body).output_cap is None:
            limits = writer.state.limits
            run_cap = limits.enforce and limits.max_output_tokens_per_call
            cap = endpoint.output_cap or (None if run_cap else self.provider.needed_cap)
            body |= wire.prepare(body, cap, endpoint.url.host)

        if not (sent := self._shortcuts.encode(body)).exact:
            raise TypeError("the request is not JSON; give messages and settings as plain values")
        variables = copy_context()
        variables.run(set_scope, self._scope)  # the agent may call from a bare thread
        response = variables.run(self._send, sent.data, deadline)
        try:
            reply = json.loads(response.content)
            read, message = wire.read_reply(reply), self.provider.message(reply)
        except (ValueError, AttributeError, RecursionError):
            raise InvalidDecision("the model's reply was not a JSON object") from None
        calls = [Call(tool.name, parsed_arguments(tool.arguments), tool.id) for tool in read.tools]
        text = self.provider.text(message)
        if not calls and not text.strip():
            raise InvalidDecision("the model's reply held neither text nor a tool call")
        self.last_message = message
        return Answer(text, calls, self.provider.was_cut(reply), message, reply)

    async def aask(self, messages: str | Sequence[Json], **options: Any) -> Answer:
        """`ask`, for an async agent."""
        answer: Answer = await asyncio.wrap_future(
            self._executor.start(partial(self.ask, messages, **options))
        )
        return answer

    @property
    def _model(self) -> Model:
        if self._given is None:
            raise TypeError('this driver has no model; give Driver(..., model=Model("NAME"))')
        return self._given

    @property
    def _endpoint(self) -> _Endpoint:
        return self._model._endpoint  # noqa: SLF001

    def _send(self, content: bytes, deadline: datetime | None) -> httpx2.Response:
        """Send, and again for each retry that the transport schedules. It may raise `Halted`."""
        endpoint = self._endpoint
        for made in count():
            self._executor.check_stopped()
            backoff_ms = min(endpoint.retries.backoff_ms * 2 ** min(made, 32), _LONGEST_BACKOFF_MS)
            retry = _ScheduledRetry()
            retries = endpoint.retries._replace(
                made=made, backoff_ms=backoff_ms, deadline=deadline, on_retry=retry.schedule
            )
            try:
                response = endpoint.client.post(
                    endpoint.url,
                    content=content,
                    headers={"content-type": "application/json"},
                    timeout=self._timeout_seconds(deadline),
                    extensions={RETRIES_EXTENSION: retries, CARRY_EXTENSION: self._shortcuts.carry},
                )
            except httpx2.RequestError:
                if retry.wait_ms is None:
                    raise
            if retry.wait_ms is None:
                break
            sleep(retry.wait_ms / 1_000)
        if not response.is_success:
            said = (
                response.text.replace(endpoint.key, "[removed]") if endpoint.key else response.text
            )
            raise RuntimeError(
                f"{self._model.name} answered with status {response.status_code}: "
                f"{said[:_QUOTED_ERROR_CHARS]}"
            )
        return response

    def _timeout_seconds(self, deadline: datetime | None) -> float | None:
        own = self._endpoint.timeout_seconds
        if deadline is None:
            return own
        left = max(0.001, (deadline - writer_of(self._scope.run).context.now()).total_seconds())
        return min(own or left, left)
