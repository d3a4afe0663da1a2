"""Replies in Gemini's format, and a client of Google's SDK that asks a provider on loopback."""

import json

from tests.ledger.providers.dialects import NO_CERTIFICATES
from tests.support.provider import Response

KEY = "a-secret-gemini-key"


def call(name, **arguments):
    return {"functionCall": {"name": name, "args": arguments}}


def chunk(*parts, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}]}


def reply(*parts, finish="STOP", **counts):
    """100 tokens in, and 10 out of which 6 are thoughts, unless `counts` say otherwise."""
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 4, "thoughtsTokenCount": 6} | counts
    return chunk(*parts or ["Done."], finishReason=finish) | {"usageMetadata": usage}


def events(*chunks):
    frames = (
        c if isinstance(c, bytes) else f"data: {json.dumps(c)}\r\n\r\n".encode() for c in chunks
    )
    return Response(frames, content_type="text/event-stream")


def as_asked(request, body):
    """The reply whole, or as a stream with a chunk for each text and one for the calls."""
    if "stream" not in request.path:
        return body
    (candidate,) = body["candidates"]
    parts = candidate["content"]["parts"]
    texts = [part for part in parts[:-1] if "text" in part]
    last = chunk(*parts[len(texts) :], finishReason=candidate["finishReason"])
    return events(*map(chunk, texts), body | last)


def failure(status, *details):
    return Response({"error": {"code": status, "message": "no", "details": details}}, status)


def client_at(url, *, vertex=False, **options):
    from google import genai
    from google.oauth2.credentials import Credentials

    quick = {"verify": NO_CERTIFICATES}
    options = {"base_url": url, "client_args": quick, "async_client_args": quick} | options
    if not vertex:
        return genai.Client(api_key=KEY, http_options=options)
    where = {"project": "shop", "location": "europe-west4", "credentials": Credentials(KEY)}
    return genai.Client(vertexai=True, http_options=options, **where)
