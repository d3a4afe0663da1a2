"""Amazon's SDKs and LiteLLM each take Bedrock's address from a variable of their own."""

from ledger.proxy.aws import SDK_VARIABLE
from ledger.proxy.launch import Launch

_LITELLM_VARIABLE = "AWS_BEDROCK_RUNTIME_ENDPOINT"
_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"


def point(launch: Launch, *, may_use_boto3: bool) -> None:
    given = launch.given
    url = launch.route("bedrock", given.get(_LITELLM_VARIABLE), _LITELLM_VARIABLE)
    launch.set(_LITELLM_VARIABLE, url)
    if not may_use_boto3:
        return
    # boto3 sends an API key only over TLS, which the proxy does not speak.
    if given.get(_KEY_VARIABLE):
        fix = "sign with AWS credentials instead, or give the client to book.wrap"
        launch.bypass(f"{_KEY_VARIABLE}, if Amazon's own SDK uses it,", fix)
    elif given.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true":
        launch.bypass("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "unset it")
    else:
        address = given.get(SDK_VARIABLE) or given.get("AWS_ENDPOINT_URL")
        launch.set(SDK_VARIABLE, launch.route("bedrock", address, SDK_VARIABLE))
