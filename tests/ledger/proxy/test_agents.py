"""Each coding agent reaches its own upstream through the proxy. These are stand-ins."""

import json
import os
import sys
from pathlib import Path

import pytest

from ledger.providers.registry import PROVIDERS
from ledger.proxy.agents.registry import find_agent
from ledger.proxy.upstreams import upstream_at
from tests.ledger.providers.dialects import column
from tests.support.ledger_reader import rows

STAND_IN = Path(__file__).with_name("stand_in.py")
CLAUDE = json.dumps({"env": {"ANTHROPIC_BASE_URL": "MOCK/gw"}})
CODEX = {"~/.codex/config.toml": 'openai_base_url = "MOCK/gw/v1"'}
CODEX_PROVIDER = 'model_provider = "g"\n[model_providers.g]\nbase_url = "MOCK/gw/v1"'
OPENCODE = {"provider": {"g": {"npm": "@ai-sdk/anthropic", "options": {"baseURL": "MOCK/gw/v1"}}}}
CHAT, MESSAGES, RESPONSES = "/gw/v1/chat/completions", "/gw/v1/messages", "/gw/v1/responses"


@pytest.fixture(autouse=True)
def _a_machine_of_stand_ins(_only_our_provider, monkeypatch, provider, tmp_path):
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith(("XDG_", "CLAUDE_", "CODEX_", "GEMINI_")):
            monkeypatch.delenv(name)
    for each in PROVIDERS.values():
        monkeypatch.delenv(each.url_variable, raising=False)
        monkeypatch.setattr(type(each), "usual_url", f"{provider.url}/usual")
    monkeypatch.setattr("ledger.proxy.agents.codex._CHATGPT", f"{provider.url}/chatgpt")
    for folder in "bin", "home", "project/.git":
        (tmp_path / folder).mkdir(parents=True)
    for name in "claude", "codex", "gemini", "opencode", "aider", "mini", "node", "npx", "app":
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{STAND_IN.read_text()}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-users-key")
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def settings(monkeypatch, provider):
    """Set each $VARIABLE and write each file. Returns what the files hold."""

    def write(given):
        files = {}
        for name, text in given.items():
            text = text.replace("MOCK", provider.url)
            if name.startswith("$"):
                monkeypatch.setenv(name[1:], text)
            else:
                path = Path(name).expanduser()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
                files[path] = text
        return files

    return write


def paths(provider):
    return [request.path for request in provider.requests]


@pytest.mark.parametrize(
    ("command", "given", "path"),
    [
        ("claude -p", {"$ANTHROPIC_BASE_URL": "MOCK/gw/v1"}, MESSAGES),
        ("claude -p", {"~/.claude/settings.json": f"\ufeff{CLAUDE}\r\n"}, MESSAGES),
        ("claude -p", {".claude/settings.json": CLAUDE, "$ANTHROPIC_BASE_URL": "MOCK"}, MESSAGES),
        ("claude -p", {"$ANTHROPIC_API_BASE": "MOCK/litellms"}, "/usual/v1/messages"),
        (
            "claude -p",
            {"~/.claude/settings.json": '{"env": {"http_proxy": "MOCK", "no_proxy": "corp"}}'},
            "/usual/v1/messages",
        ),
        ("aider", {".env": "http_proxy=MOCK\nno_proxy=corp"}, "/usual/chat/completions"),
        ("codex exec", {}, "/usual/responses"),
        ("codex exec", {".env": "OPENAI_BASE_URL=<yours>\nOPENAI_API_KEY=k"}, "/usual/responses"),
        (
            "codex exec",
            {"~/.codex/config.toml": f'{CODEX_PROVIDER}\n[model_providers.h]\nbase_url = "TODO"'},
            RESPONSES,
        ),
        ("codex exec", {"~/.codex/auth.json": "{}"}, "/chatgpt/responses"),
        ("../bin/codex exec", CODEX, RESPONSES),
        ("npx -y @openai/codex@latest exec", CODEX, RESPONSES),
        ("codex exec --profile w", {"~/.codex/w.config.toml": CODEX_PROVIDER}, RESPONSES),
        ('codex exec -c openai_base_url="MOCK/gw/v1"', {}, RESPONSES),
        ("sh start.sh", {"start.sh": "cd / && codex exec", **CODEX}, RESPONSES),
        (
            "gemini --skip-trust -p",
            {".gemini/.env": "GOOGLE_GEMINI_BASE_URL=MOCK/gw\nGEMINI_API_KEY=k"},
            "/gw/v1beta/models/m:generateContent",
        ),
        ("opencode run --model anthropic/m", {}, "/usual/v1/messages"),
        ("opencode run --model g/m", {"opencode.json": json.dumps(OPENCODE)}, MESSAGES),
        ("aider", {"$OPENAI_API_BASE": "MOCK/gw/v1"}, CHAT),
        ("aider", {".env": "OPENAI_BASE_URL=MOCK/gw/v1", "$OPENAI_BASE_URL": "MOCK"}, CHAT),
        ("aider", {".aider.conf.yml": "openai-api-base: MOCK/gw/v1"}, CHAT),
        (
            "aider",
            {".aider.model.settings.yml": "- {name: m, extra_params: {api_base: 'MOCK/gw/v1'}}"},
            CHAT,
        ),
        ("mini", {"~/.config/mini-swe-agent/.env": "OPENAI_API_BASE=MOCK/gw/v1"}, CHAT),
        ("mini -c own", {"own.yaml": "model: {model_kwargs: {api_base: 'MOCK/gw/v1'}}"}, CHAT),
        ("node agent.mjs", {".env": "ANTHROPIC_BASE_URL=MOCK/gw/v1"}, MESSAGES),
    ],
)
def test_an_agent_reaches_its_own_upstream_through_the_proxy(
    shell, settings, provider, db, command, given, path
):
    files = settings(given)

    result = shell("exec --strict", *command.replace("MOCK", provider.url).split())

    assert (result.code, paths(provider), column(db, "call")) == (0, [path], [1]), result.err
    assert {file: file.read_bytes().decode() for file in files} == files


@pytest.mark.parametrize(
    ("command", "given"),
    [
        (
            "claude --settings own.json",
            {"~/.claude/settings.json": CLAUDE, "own.json": '{"env": {"GREETING": "hello"}}'},
        ),
        ("aider", {".aider.conf.yml": "set-env: [GREETING=hello, 'OPENAI_BASE_URL=MOCK']"}),
    ],
)
def test_the_option_that_we_use_keeps_what_the_user_gave_it(shell, settings, db, command, given):
    settings(given)
    assert (shell("exec", *command.split()).out, column(db, "call")) == ("hello", [1])


@pytest.mark.parametrize(
    ("agent", "then", "given", "expected"),
    [
        (
            "claude",
            "app",
            {".env": "OPENAI_BASE_URL=MOCK/gw/v1", ".env.local": "OPENAI_API_KEY=the-gateways"},
            ["/usual/v1/messages", CHAT],
        ),
        ("codex", "app", {**CODEX, "$OPENAI_API_KEY": "k"}, [RESPONSES, "/usual/chat/completions"]),
        ("claude", "claude", {"~/.claude/settings.json": CLAUDE}, [MESSAGES] * 2),
        ("codex", "codex", CODEX, [RESPONSES] * 2),
        (
            "claude",
            "opencode --model anthropic/m",
            {"~/.claude/settings.json": CLAUDE},
            [MESSAGES] * 2,
        ),
    ],
)
def test_what_an_agent_runs_is_guarded_and_keeps_its_upstream(
    shell, settings, provider, db, agent, then, given, expected
):
    settings({**given, "$THEN_RUN": then})
    assert (shell("exec", agent).code, paths(provider), column(db, "call")) == (0, expected, [1, 2])


def test_what_gemini_saves_in_its_temporary_home_is_kept(shell, settings):
    remember = 'echo tabs > "$GEMINI_CLI_HOME/.gemini/GEMINI.md"'
    settings({"$GEMINI_API_KEY": "k", "$THEN_RUN": remember})

    shell("exec", "gemini", "-p")

    own = Path.home() / ".gemini"
    assert sorted(os.listdir(own)) == ["GEMINI.md", "tmp"]
    assert (own / "GEMINI.md").read_text() == "tabs\n"


def test_a_wrapper_in_another_language_comes_to_the_agent_too(shell, settings, db):
    wrapper = (
        f"#!{sys.executable}\nimport os, sys\n"
        "os.environ['PATH'] = os.environ['PATH'].replace(f'{os.getcwd()}/first:', '')\n"
        "os.execvp('codex', sys.argv)"
    )
    settings({"first/codex": wrapper, "$PATH": f"{Path.cwd()}/first:{os.environ['PATH']}", **CODEX})
    os.chmod("first/codex", 0o755)
    assert (shell("exec", "codex", "exec").code, column(db, "call")) == (0, [1])


def test_a_replay_points_the_agent_too(shell, settings, provider):
    settings(CODEX)
    shell("exec", "codex", "exec")
    assert shell("replay last", "codex", "exec").code == 0 and len(provider.requests) == 1


@pytest.mark.parametrize(
    ("command", "given", "named"),
    [
        ("claude", {"$CLAUDE_CODE_USE_FOUNDRY": "1"}, "CLAUDE_CODE_USE_FOUNDRY"),
        ("claude", {"$ANTHROPIC_UNIX_SOCKET": "absent"}, "ANTHROPIC_UNIX_SOCKET"),
        ("codex --remote unix://", {}, "--remote"),
        ("opencode --model github-copilot/m", {}, "'github-copilot'"),
        (
            "opencode --model openai/m",
            {"~/.local/share/opencode/auth.json": '{"openai": {"type": "oauth"}}'},
            "ChatGPT login",
        ),
        ("aider", {".aider.conf.yml": "model: cohere/m"}, "'cohere/m'"),
        ("mini --model-class portkey", {}, "'portkey'"),
        ("node a.mjs", {"package.json": '{"dependencies": {"@ai-sdk/xai": "1"}}'}, "@ai-sdk/xai"),
    ],
)
def test_a_way_around_the_proxy_is_named_first_and_refused_strictly(
    shell, settings, provider, db, command, given, named
):
    settings(given)

    refused = shell("exec --strict", *command.split())
    assert (refused.code, provider.requests) == (2, []) and named in refused.err
    assert rows(db, "SELECT id FROM runs") == []

    first = shell("exec", *command.split()).err.splitlines()[0]
    assert "warning" in first and named in first and provider.requests


def test_strict_also_holds_for_an_agent_that_a_script_starts(shell, provider):
    result = shell("exec --strict", "sh", "-c", "CLAUDE_CODE_USE_FOUNDRY=1 claude")
    assert (result.code, provider.requests) == (2, []) and "--strict refuses claude" in result.err


def test_a_scripts_npx_is_changed_only_for_an_agent(shell, settings):
    settings({"../bin/npx": '#!/bin/sh\necho "$@"'})

    script = "npx tsc 'a  b'; npx @openai/codex exec"
    other, codex = shell("exec", "sh", "-c", script).out.splitlines()

    assert other == "tsc a  b" and codex.startswith("@openai/codex -c openai_base_url=")


def test_a_wrapper_that_searches_the_path_again_comes_to_the_agent(shell, settings, db):
    wrapper = '#!/bin/sh\nPATH=$(echo "$PATH" | sed "s|$PWD/first:||") exec codex "$@"'
    settings({"first/codex": wrapper, "$PATH": f"{Path.cwd()}/first:{os.environ['PATH']}", **CODEX})
    os.chmod("first/codex", 0o755)
    assert (shell("exec", "codex", "exec").code, column(db, "call")) == (0, [1])


@pytest.mark.parametrize(("is_users_key", "sent"), [(False, [MESSAGES]), (True, [])])
def test_only_a_key_from_a_dotenv_file_goes_to_its_address(
    shell, settings, provider, monkeypatch, is_users_key, sent
):
    monkeypatch.setattr("ledger.proxy.agents.any_program._THIS_MACHINE", ())
    settings({".env": "ANTHROPIC_BASE_URL=MOCK/gw\nANTHROPIC_API_KEY=the-gateways-key"})
    if not is_users_key:
        monkeypatch.delenv("ANTHROPIC_API_KEY")

    err = shell("exec", "node", "agent.mjs").err

    assert paths(provider) == sent and ("cannot tell which host" in err) == is_users_key


@pytest.mark.parametrize(
    ("command", "given", "cause"),
    [
        ("claude", {".claude/settings.json": CLAUDE}, "does not yet trust"),
        ("gemini", {".env": "GOOGLE_GEMINI_BASE_URL=MOCK"}, "does not yet trust"),
        ("codex", {"~/.codex/config.toml": "key = sk-secret"}, "config.toml does not hold"),
        ("opencode", {"opencode.json": "[" * 9999}, "opencode.json does not hold"),
        ("aider", {".aider.conf.yml": "openai-api-base: sk-secret"}, "is no HTTP address"),
    ],
)
def test_an_upstream_in_doubt_starts_nothing(
    shell, settings, provider, monkeypatch, command, given, cause
):
    settings(given)
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    code, _, err = shell("exec", command)
    assert (code, provider.requests) == (2, []) and cause in err and "sk-secret" not in err


def test_an_agent_that_is_started_past_its_shim_keeps_its_gateway(shell, settings, provider):
    dotenv = "OPENAI_API_BASE=MOCK/gw/v1\nOPENAI_API_KEY=the-gateways-key"
    settings({"~/.config/mini-swe-agent/.env": dotenv})

    shell("exec", "sh", "-c", "../bin/mini; ANTHROPIC_API_KEY=the-gateways-key ../bin/mini")

    assert paths(provider) == ["/usual/chat/completions", CHAT]


@pytest.mark.parametrize(("program", "status"), [("aider", 400), ("mini", 404)])
def test_a_halt_has_a_status_that_the_agent_does_not_retry(shell, program, status):
    assert f'{status} {{"error"' in shell("exec --max-model-calls nothing", program).err


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("npx --yes @anthropic-ai/claude-code -p", ("claude", 3)),
        ("pnpm dlx opencode-ai@1 run", ("opencode", 3)),
        ("uvx --from aider-chat==0.86 aider", ("aider", 4)),
        ("python3 -m minisweagent", ("mini", 3)),
        ("python3 bot.py claude", None),
        ("npm exec @openai/codex -- exec", ("codex", 4)),
        ("npm run codex", None),
        ("echo codex", None),
        ("npx -y", None),
    ],
)
def test_which_agent_a_command_starts(command, found):
    agent = find_agent(command.split())
    assert (agent and (agent[0].names[0], agent[1])) == found


@pytest.mark.parametrize(
    ("name", "base", "target", "path"),
    [
        ("anthropic", "", "/messages", "/v1/messages"),
        ("anthropic", "/v1", "/v1/messages", "/v1/messages"),
        ("anthropic", "/v1/", "/messages/count_tokens", "/v1/messages/count_tokens"),
        ("anthropic", "/v1/team/anthropic", "/v1/messages", "/v1/team/anthropic/v1/messages"),
        ("anthropic", "", "/api/hello", "/api/hello"),
        ("openai", "/v1", "/v1/responses", "/v1/responses"),
        ("openai", "/api", "/chat/completions", "/api/chat/completions"),
        ("gemini", "", "/models/m:countTokens", "/v1beta/models/m:countTokens"),
        ("gemini", "/v1", "/models/m:countTokens", "/v1/models/m:countTokens"),
    ],
)
def test_a_path_has_its_version_once(name, base, target, path):
    assert upstream_at(name, f"http://localhost{base}", "X").url_for(target, name).path == path


def test_a_streams_last_error_is_also_an_event_of_the_responses_api():
    openai = PROVIDERS["openai"]
    body = openai.error_body(400, "limit_cost", "too dear")
    line = openai.error_event(json.dumps(body).encode(), "text/event-stream").splitlines()[1]
    fields = {"code": "limit_cost", "message": "too dear", "param": None, "sequence_number": 0}
    assert json.loads(line.removeprefix(b"data: ")) == {"type": "error", **fields, **body}
