"""Bedrock's replies, and its check of a signature. Neither uses botocore or the product's code."""

import hmac
import json
import re
import struct
from base64 import b64encode
from functools import cache
from hashlib import sha256
from urllib.parse import quote
from zlib import crc32

import boto3
from botocore.config import Config

from tests.support.provider import Response, streamed

KEY, SECRET, TOKEN = "AKIDFAKE", "fake-secret", "fake-bearer-token"
FRAMES = "application/vnd.amazon.eventstream"
HELLO = [{"role": "user", "content": [{"text": "Hello"}]}]


@cache
def _session():
    return boto3.Session(KEY, SECRET, region_name="eu-west-1")


def boto_client(url, service="bedrock-runtime", verify=None, **config):
    return _session().client(service, endpoint_url=url, verify=verify, config=Config(**config))


def is_authentic(request):
    said = request.headers.get("authorization", "")
    parts = re.fullmatch(
        rf"(\S+) Credential={KEY}/(\S+), SignedHeaders=(\S+), Signature=(\w+)", said
    )
    if parts is None:
        return said == f"Bearer {TOKEN}"
    algorithm, scope, names, signature = parts.groups()
    path, _, query = request.path.partition("?")
    headers = "".join(f"{name}:{request.headers.get(name)}\n" for name in names.split(";"))
    canonical = ["POST", quote(path), query, headers, names, sha256(request.content).hexdigest()]
    digest, key = sha256("\n".join(canonical).encode()).hexdigest(), f"AWS4{SECRET}".encode()
    signed = "\n".join([algorithm, request.headers["x-amz-date"], scope, digest])
    for part in (*scope.split("/"), signed):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature and "host" in names


def answers(provider, *replies):
    """As `provider.answers`, but only to a request that is signed as it was sent."""
    provider.answers(*replies)
    script, denied = provider.script, failure(403, "InvalidSignatureException")
    provider.script = lambda request: script(request) if is_authentic(request) else denied


def failure(status, name, **headers):
    return Response(
        {"message": "No."}, status, headers={"x-amzn-errortype": f"{name}:x", **headers}
    )


def frame(name, payload, kind="event"):
    pairs = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f"!B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in pairs.items()
    )
    rest = headers + json.dumps(payload | {"p": "abc"}).encode()
    data = struct.pack("!II", len(rest) + 16, len(headers))
    data += crc32(data).to_bytes(4) + rest
    return data + crc32(data).to_bytes(4)


def chunks(*events):
    return [frame("chunk", {"bytes": b64encode(json.dumps(e).encode()).decode()}) for e in events]


def converse_reply(*tool_ids, text="Done.", **more):
    calls = [{"toolUse": {"toolUseId": i, "name": "look", "input": {"a": 1}}} for i in tool_ids]
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": text}, *calls]}},
        "stopReason": "tool_use" if calls else "end_turn",
        "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
        "metrics": {"latencyMs": 5},
    } | more


def converse_frames(*tool_ids):
    reply, first = converse_reply(*tool_ids), {"contentBlockIndex": 0}
    events = [
        ("messageStart", {"role": "assistant"}),
        ("contentBlockDelta", first | {"delta": {"text": "Done."}}),
        ("contentBlockStop", first),
    ]
    for index, tool_id in enumerate(tool_ids, 1):
        place, call = {"contentBlockIndex": index}, {"toolUseId": tool_id, "name": "look"}
        events += [
            ("contentBlockStart", place | {"start": {"toolUse": call}}),
            ("contentBlockDelta", place | {"delta": {"toolUse": {"input": '{"a": 1}'}}}),
            ("contentBlockStop", place),
        ]
    events.append(("messageStop", {"stopReason": reply["stopReason"]}))
    events.append(("metadata", {key: reply[key] for key in ("usage", "metrics")}))
    return [frame(*event) for event in events]


def claude_reply(*tool_ids, model="house"):
    calls = [{"type": "tool_use", "id": i, "name": "look", "input": {}} for i in tool_ids]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": calls or [{"type": "text", "text": "Done."}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 10},
    }


def claude_events(*tool_ids, model="house"):
    reply = claude_reply(*tool_ids, model=model)
    usage = {"input_tokens": 100, "output_tokens": 1}
    yield {"type": "message_start", "message": reply | {"content": [], "usage": usage}}
    for index, block in enumerate(reply["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": reply["stop_reason"]}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def stream_of(frames):
    return streamed(frames, FRAMES)
