"""Which wire format an endpoint speaks, and which endpoints generate nothing."""

import re

from ledger.providers.anthropic import Messages
from ledger.providers.base import WireFormat
from ledger.providers.embeddings import Embeddings, OllamaEmbeddings
from ledger.providers.ollama import OllamaChat
from ledger.providers.openai_chat import ChatCompletions
from ledger.providers.openai_responses import Responses

_FORMATS = (
    ChatCompletions(),
    Responses(),
    Messages(),
    OllamaChat(),
    Embeddings(),
    OllamaEmbeddings(),
)

# A list of what is free, so that an endpoint which we do not know is never taken for free.
_FREE_POST = re.compile(
    r"/(count[_-]tokens(:rawPredict)?|input_tokens|moderations|cancel|oauth2?/token"
    r"|(files|file_batches|uploads|vector_stores|conversations|assistants|skills|threads)"
    # An id, unlike an endpoint below a deployment that has one of these names, is no plain word.
    r"|(uploads|vector_stores|conversations|assistants|skills)/(?![a-z]+$)[^/]+"
    r"(/(parts|complete|items|versions))?"
    r"|threads/[^/]+/messages"
    r"|api/(show|pull|push|create|copy|blobs/[^/]+))$"
)


def format_for(path: str) -> WireFormat | None:
    return next((wire for wire in _FORMATS if path.rstrip("/").endswith(wire.path_end)), None)


def generates(method: str, path: str) -> bool:
    return method == "POST" and not _FREE_POST.search(path.rstrip("/"))
