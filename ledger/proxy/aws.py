"""Send a program's request on to AWS: find its region, and sign it again.

A program signs for the proxy's address, and before a cap is set, so its signature never holds.
"""

import asyncio
import os
import re
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import httpx2

from ledger.http.signatures import SIGNATURE_HEADERS, SIGNER_EXTENSION, is_signed
from ledger.providers.clouds import Bedrock
from ledger.proxy.errors import Refusal
from ledger.proxy.upstreams import Upstream

SDK_VARIABLE = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"

_USUAL = httpx2.URL(Bedrock.usual_url)
_SCOPE = re.compile(r"Credential=(?P<key>[^/]+)/\d{8}/(?P<region>[a-z0-9-]+)/(?P<service>[\w-]+)/")
# Claude Code asks the same address for these, which another host serves.
_CONTROL_PATHS = ("/inference-profiles", "/foundation-models")


class Aws:
    """The AWS settings and credentials of the process that runs the proxy."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._lock = asyncio.Lock()  # a botocore session is for one thread at a time

    async def locate(self, upstream: Upstream, authorization: str, target: str) -> Upstream:
        """Bedrock's upstream, at the address that the program would have used."""
        _require_botocore()  # which also reads its streams
        if upstream.base.host != _USUAL.host:
            return upstream
        address = await self._off_loop(self._address, upstream.variable, authorization, target)
        return upstream._replace(base=httpx2.URL(address))

    async def sign(self, request: httpx2.Request) -> None:
        """Sign a request that the program signed, now and again if its body changes."""
        if not is_signed(request):
            return
        if (scope := _SCOPE.search(request.headers["authorization"])) is None:
            raise _refusal("a request's AWS signature names no region; sign with SigV4")
        credentials = await self._off_loop(self._credentials_for, scope["key"])

        def signer(sent: httpx2.Request) -> None:
            from botocore.auth import SigV4Auth
            from botocore.awsrequest import AWSRequest

            for name in SIGNATURE_HEADERS:
                sent.headers.pop(name, None)
            covered = {
                name: value
                for name, value in sent.headers.items()
                if name in ("host", "content-type") or name.startswith("x-amz")
            }
            signed = AWSRequest(sent.method, str(sent.url), covered, sent.content)
            SigV4Auth(credentials, scope["service"], scope["region"]).add_auth(signed)
            sent.headers.update(dict(signed.headers))

        signer(request)
        request.extensions[SIGNER_EXTENSION] = signer

    async def _off_loop(self, work: Callable[..., Any], *arguments: str) -> Any:
        _require_botocore()
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            async with self._lock:
                return await asyncio.to_thread(work, *arguments)
        except (BotoCoreError, ClientError) as error:
            raise _refusal(f"cannot use your AWS settings ({error}); mend them or log in") from None

    @cached_property
    def _session(self) -> Any:
        from botocore.session import Session

        return Session()

    def _address(self, variable: str, authorization: str, target: str) -> str:
        from botocore.configprovider import ConfiguredEndpointProvider

        session, service = self._session, "bedrock-runtime"
        if variable == SDK_VARIABLE:  # only Amazon's own SDKs read these settings
            files = session.full_config, session.get_scoped_config()
            configured = ConfiguredEndpointProvider(*files, service, environ={}).provide()
            if configured and not session.get_config_variable("ignore_configured_endpoint_urls"):
                return str(configured)
            service += "-fips" if session.get_config_variable("use_fips_endpoint") else ""
        elif target.startswith(_CONTROL_PATHS):
            service = "bedrock"
        if scope := _SCOPE.search(authorization):
            return f"https://{service}.{scope['region']}.amazonaws.com"
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        if not re.fullmatch("[a-z0-9-]+", region or ""):
            raise _refusal("a request to Bedrock names no region; export AWS_REGION")
        self._warn(f"a Bedrock API key names no region, so requests go to your default, {region}")
        return f"https://{service}.{region}.amazonaws.com"

    def _credentials_for(self, key: str) -> Any:
        """Ours, if they can be the program's. Another's would move the bill to another account."""
        found = self._session.get_credentials()
        ours = found and found.get_frozen_credentials()
        if ours and ours.access_key == key:
            return ours
        # Each process that logs in by a role or by SSO gets a temporary key of its own.
        profile = os.environ.get("AWS_PROFILE")
        if ours and ours.token and profile and found.method != "env" and key.startswith("ASIA"):
            self._warn(f"requests to AWS are signed again as AWS_PROFILE {profile}")
            return ours
        raise _refusal(
            "a request is signed with AWS credentials that exec does not have, and must be signed "
            "again; export the program's AWS_PROFILE, or its AWS_ACCESS_KEY_ID and secret"
        )


def _require_botocore() -> None:
    if find_spec("botocore") is None:
        raise _refusal("a request to AWS needs botocore; pip install 'haltledger[bedrock]'")


def _refusal(message: str) -> Refusal:
    return Refusal(400, "aws_settings", message)
