"""Sign a request again once its body has changed, since AWS's signature covers the body."""

from collections.abc import Callable
from inspect import isawaitable
from typing import Any

# Signs a request in place. An async client's returns something to await.
Signer = Callable[[Any], Any]

SIGNER_EXTENSION = "haltledger_signer"
SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")


def is_signed(request: Any) -> bool:
    return bool(request.headers.get("authorization", "").startswith("AWS4-"))


def sign_again(given: Any, sent: Any, signer: Signer | None) -> Any:
    """Sign `sent` if it is `given` with another body. The request may name its own signer."""
    signer = given.extensions.get(SIGNER_EXTENSION, signer)
    if signer is None or sent.stream is given.stream or not is_signed(given):
        return None
    for name in SIGNATURE_HEADERS:
        sent.headers.pop(name, None)
    return signer(sent)


async def sign_again_async(given: Any, sent: Any, signer: Signer | None) -> None:
    if isawaitable(signing := sign_again(given, sent, signer)):
        await signing


def signer_of(sdk_client: Any, http_client: Any) -> Signer | None:
    """What signed an SDK's request: its HTTP client's `auth`, or else the SDK's last hook."""
    if (auth := http_client.auth) is not None:
        return lambda request: request.headers.update(next(auth.sync_auth_flow(request)).headers)
    hook: Signer | None = getattr(sdk_client, "_prepare_request", None)
    return hook
