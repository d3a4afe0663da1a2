"""The program behind `exec`. It asks until it is refused, and notes each whole answer."""

import json
import os
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from tests.torture.tally import Tally


def usage_in(reply, is_streamed):
    if not is_streamed:
        return json.load(reply)["usage"]
    usage = None
    for line in reply:
        if line.startswith(b"data: [DONE]"):
            return usage
        if line.startswith(b"data: "):
            usage = json.loads(line.removeprefix(b"data: ")).get("usage")
    return None


def main(tally_path, run_id, *kinds):
    tally, url = Tally(tally_path), urlsplit(os.environ["OPENAI_BASE_URL"])
    for number, kind in enumerate(kinds):
        body = {"model": "house", "messages": [{"role": "user", "content": run_id}], "seed": number}
        if kind == "stream":
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        with closing(HTTPConnection(url.netloc)) as connection:
            headers = {"content-type": "application/json"}
            connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), headers)
            reply = connection.getresponse()
            if reply.status != 200 or not (usage := usage_in(reply, kind == "stream")):
                return
        tally.note("answered", run_id, 1 + 10 * usage["completion_tokens"])
        tally.note("got", "answers through the proxy")


if __name__ == "__main__":
    with suppress(ConnectionError, HTTPException):  # its `exec` was killed, or the reply was cut
        main(*sys.argv[1:])
