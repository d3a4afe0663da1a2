"""What the proxy answers when it cannot pass on a provider's response."""

import json

import httpx2

from ledger.errors import Halted, LedgerError
from ledger.http.guard import was_sent
from ledger.log.json_value import error_text
from ledger.providers.provider import Provider
from ledger.proxy.upstreams import Upstream


class Refusal(Exception):
    """An answer that no provider gave."""

    def __init__(self, status: int, code: str, message: str, *, may_retry: bool = False) -> None:
        super().__init__(message)
        self.status, self.code, self.may_retry = status, code, may_retry

    def body(self, provider: Provider) -> bytes:
        """The error as JSON, in the shape that the provider's SDKs read."""
        return json.dumps(
            provider.error_body(self.status, self.code, f"haltledger: {self}")
        ).encode()


def refusal_for(error: Exception, upstream: Upstream, *, is_recorded: bool = False) -> Refusal:
    """The status and message with which to answer an error."""
    if isinstance(error, Refusal):
        return error
    # Few clients retry a 400, while a 401, 402 or 403 sends some to ask for a login or a top-up.
    if isinstance(error, Halted):
        return Refusal(upstream.halt_status, error.reason, str(error))
    if isinstance(error, LedgerError):
        return Refusal(upstream.halt_status, "ledger_error", str(error))
    if isinstance(error, httpx2.RequestError):
        # A ledger in front of ours charges for a 502, and not for a 503.
        status, what = (502, "lost") if was_sent(httpx2, error) else (503, "cannot reach")
        message = (
            f"{what} the provider at {upstream.origin} ({error_text(error)}); "
            f"check that it is up, and that {upstream.variable} names it"
        )
        if is_recorded:
            message = f"a call fails as it did in the recording ({error_text(error)})"
        return Refusal(status, "upstream_unavailable", message, may_retry=True)
    return Refusal(500, "proxy_error", f"the proxy failed: {error_text(error)}")
