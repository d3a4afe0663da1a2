import re
import socket
import subprocess
import sys

import httpx2
import pytest

from cli.commands import serve

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.mark.parametrize(("source", "role"), [("ledger", "operator"), ("bundle", "viewer")])
def test_the_printed_link_signs_in_and_a_signal_ends_it(book, db, cli, source, role):
    with book.run("refunds"):
        pass
    token = cli("token", "create", "ann", "--role", "viewer", "--json").json["token"]
    cli("export", "last", "--out", "bundle")
    words = [sys.executable, "-m", "cli", "--db", db if source == "ledger" else source, "serve"]
    with subprocess.Popen([*words, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line.strip() for line in server.stdout if line.startswith("http"))
            url = re.match(r"http://127\.0\.0\.1:\d+", link)[0]
            with httpx2.Client(follow_redirects=True) as tab:
                assert f">{role}<" in tab.get(link).text
                assert "refunds" in tab.get(f"{url}/api/runs").text
                by_token = tab.get(f"{url}/api/runs", headers={"Authorization": f"Bearer {token}"})
                assert by_token.status_code == (200 if source == "ledger" else 401)
        finally:
            server.terminate()
    assert server.returncode == 0


def test_what_cannot_be_served_is_refused_with_the_fix(book, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = ["--port", str(taken.getsockname()[1])]
        for words, error in [
            ([], "another --host or --port"),
            (["--host", ""], "is empty"),
            (["--allow-host", "https://x.test"], "no host name"),
            (["--trusted-proxy", "127.0.0.1"], "--user-role"),
            (["--user-header", "X-User"], "--trusted-proxy"),
            (["--trusted-proxy", "0.0.0.0/0"], "anybody"),
            (["--user-role", "ann=boss"], "USER=ROLE"),
        ]:
            result = cli("serve", *port, *words)
            assert (result.code, error in result.err) == (2, True), result
        monkeypatch.setattr(serve, "find_spec", lambda name: None)
        assert "[console]" in cli("serve", *port).err
