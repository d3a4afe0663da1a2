"""Sign LiteLLM's requests to AWS again. It signs them early, and then lets go of the signer."""

import sys
from collections import deque
from typing import Any

from ledger.http.signatures import Signer

# Each signature with what made it. A request is sent soon after it is signed.
_recent: deque[tuple[str, Any]] = deque(maxlen=4_096)


def keep_signers() -> None:
    """From now on, note which signer made each of LiteLLM's signatures."""
    from botocore.auth import SigV4Auth

    add_auth = SigV4Auth.add_auth

    def add_and_note(signer: Any, request: Any) -> None:
        add_auth(signer, request)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("litellm."):
            _recent.appendleft((request.headers["authorization"], signer))

    SigV4Auth.add_auth = add_and_note


def signer_for(request: Any) -> Signer | None:
    """What signs a changed copy of `request` with the same key, and over the same headers."""
    signature = request.headers.get("authorization", "")
    signer = next((signer for made, signer in _recent.copy() if made == signature), None)
    if signer is None:
        return None
    names = signature.partition("SignedHeaders=")[2].partition(",")[0].split(";")

    def sign(sent: Any) -> None:
        from botocore.awsrequest import AWSRequest

        headers = {name: sent.headers[name] for name in names if name in sent.headers}
        signed = AWSRequest(sent.method, str(sent.url), headers, sent.content)
        signer.add_auth(signed)
        sent.headers.update(dict(signed.headers))

    return sign
