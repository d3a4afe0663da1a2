"""A provider on loopback, which answers each request with what a test's script returns."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    headers: dict
    body: object
    content: bytes = field(default=b"", compare=False)


@dataclass
class Response:
    """`body` is JSON, bytes, or an iterator of bytes to send as chunks. None hangs up."""

    body: object
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = content = self.rfile.read(int(self.headers.get("content-length", 0)))
        with suppress(ValueError):
            body = json.loads(body)
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        request.content = content
        self.server.requests.append(request)
        reply = self.server.script(request)
        try:
            self._send(reply if isinstance(reply, Response) else Response(reply))
        except ConnectionError:  # from the client, or from a script that cuts its own stream
            self.close_connection = True

    do_GET = do_POST

    def _send(self, reply):
        body = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else reply.body
        if body is None:
            raise ConnectionError
        self.send_response(reply.status)
        for name, value in {"content-type": reply.content_type, **reply.headers}.items():
            self.send_header(name, value)
        if isinstance(body, bytes):
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.script = lambda request: chat_reply()
        self.closing = threading.Event()  # a script that must stay silent waits for this

    def handle_error(self, request, client_address):
        if not self.closing.is_set() and not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def answers(self, *replies):
        """Give these replies in turn, and the last one for ever after."""
        self.script = lambda request: replies[min(len(self.requests), len(replies)) - 1]


@contextmanager
def serving(tls=None):
    with Provider() as provider:
        if tls:
            provider.socket = tls.wrap_socket(provider.socket, server_side=True)
            provider.url = provider.url.replace("http:", "https:")
        threading.Thread(target=provider.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield provider
        finally:
            provider.closing.set()
            provider.shutdown()


def chat_reply(content="Done.", tools=(), usage=(100, 10), model="house"):
    """A Chat Completions body. Each of `tools` is (id, name, arguments)."""
    message = {"role": "assistant", "content": None if tools else content}
    if tools:
        message["tool_calls"] = [
            {
                "id": id_,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for id_, name, args in tools
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if tools else "stop"}
    body = {"id": "chat-1", "object": "chat.completion", "created": 1, "model": model}
    if usage:
        tokens = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
        body["usage"] = {**tokens, "total_tokens": sum(usage)}
    return {**body, "choices": [choice]}


def sse(*events):
    """Frame each event. A string is sent as it is, such as "[DONE]"."""
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        yield f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def streamed(chunks, content_type="text/event-stream"):
    return Response(chunks, content_type=content_type)
