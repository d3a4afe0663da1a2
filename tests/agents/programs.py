"""The agents: how a user starts each one, and how a model asks it to run a command.

Each is told of the mock as its users name a gateway, in a variable or in its own settings.
In those texts, MOCK stands for the mock's address.
"""

import json
import re
from dataclasses import dataclass, field

from tests.agents.mock_model import KEY

TASK = "Get the check to pass."


@dataclass(frozen=True, kw_only=True)
class Agent:
    name: str
    title: str
    package: str
    command: tuple
    tool: str | None  # the one that runs a shell command
    command_key: str = "command"
    other_arguments: dict = field(default_factory=dict)
    last_command: str | None = None  # with which it is told to stop, if an answer will not do
    variables: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # files, by their path below HOME

    def is_main_call(self, body):
        """False for a side call, such as one for a title."""
        return f'"name": "{self.tool}"' in json.dumps(body.get("tools"))

    def reply(self, commands):
        """The text and tool calls that ask for these commands, or for the end if there are none."""
        if commands is None and self.last_command is None:
            return "All done.", []
        return "Next step.", [
            (self.tool, {self.command_key: command, **self.other_arguments})
            for command in commands or [self.last_command]
        ]


class CodexWithScripts(Agent):
    """With its newest models, Codex offers one tool that runs JavaScript, which calls the rest."""

    def is_main_call(self, body):
        return True

    def reply(self, commands):
        text, calls = super().reply(commands)
        script = "text(await tools.{}({}));"
        return text, [("exec", script.format(name, json.dumps(given))) for name, given in calls]


class Aider(Agent):
    """It has no tools. A reply holds edits, and one that does not apply is asked for again."""

    def is_main_call(self, body):
        return True

    def reply(self, commands):
        if commands is None:
            return "All done.", []
        if re.fullmatch(r"echo \d+", commands[0]):
            return self._edit("notes.txt", f"{commands[0]}\n", "other\n"), []
        return "".join(self._edit(f"step-{n}.txt", "", f"{n}\n") for n in range(1, 4)), []

    @staticmethod
    def _edit(path, old, new):
        return f"{path}\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n\n"


# No agent can reach a network. These keep each from trying.
QUIET = {
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
    "NO_GCE_CHECK": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "GEMINI_TELEMETRY_ENABLED": "false",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "npm_config_offline": "true",
}
_CODEX_QUIET = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"
_CODEX_GATEWAY = """\
[model_providers.gateway]
name = "Gateway"
base_url = "MOCK/v1"
env_key = "GATEWAY_KEY"
"""
_GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}


def _claude_code(name, title, variables, settings):
    return Agent(
        name=name,
        title=title,
        package="@anthropic-ai/claude-code",
        command=("claude", "-p", TASK, "--model", "claude-sonnet-4-5", "--allowedTools", "Bash"),
        tool="Bash",
        variables={"ANTHROPIC_API_KEY": KEY, **variables},
        settings={".claude/settings.json": json.dumps(settings)},
    )


def _codex(name, title, key_variable, config, model="gpt-5", kind=Agent):
    options = "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model
    return kind(
        name=name,
        title=title,
        package="@openai/codex",
        command=("codex", "exec", *options, TASK),
        tool="exec_command",
        command_key="cmd",
        variables={key_variable: KEY},
        settings={".codex/config.toml": config},
    )


def _opencode(name, title, model, variables, providers):
    config = {"$schema": "https://opencode.ai/config.json", "share": "disabled"}
    return Agent(
        name=name,
        title=title,
        package="opencode-ai",
        command=("opencode", "run", "--model", model, TASK),
        tool="bash",
        other_arguments={"description": "Runs a command"},
        variables=variables,
        settings={".config/opencode/opencode.json": json.dumps(config | {"provider": providers})},
    )


def _vercel(provider, title, model):
    prefix = provider.upper()
    return Agent(
        name=f"vercel-{provider}",
        title=title,
        package="ai",
        command=("node", "INSTALLED/node/vercel_agent.mjs", provider, model, TASK),
        tool="shell",
        variables={f"{prefix}_API_KEY": KEY, f"{prefix}_BASE_URL": "MOCK/v1"},
    )


AGENTS = [
    _claude_code("claude", "Claude Code", {"ANTHROPIC_BASE_URL": "MOCK"}, {}),
    _claude_code(
        "claude-gateway",
        "Claude Code, gateway in its settings",
        {},
        {"env": {"ANTHROPIC_BASE_URL": "MOCK"}},
    ),
    _codex("codex", "Codex", "CODEX_API_KEY", f'openai_base_url = "MOCK/v1"\n{_CODEX_QUIET}'),
    _codex(
        "codex-gateway",
        "Codex, provider in its settings",
        "GATEWAY_KEY",
        f'model_provider = "gateway"\n{_CODEX_QUIET}{_CODEX_GATEWAY}',
    ),
    _codex(
        "codex-scripts",
        "Codex, with its default model's scripts",
        "CODEX_API_KEY",
        f'openai_base_url = "MOCK/v1"\n{_CODEX_QUIET}',
        "gpt-6.3-astra",
        CodexWithScripts,
    ),
    Agent(
        name="gemini",
        title="Gemini CLI",
        package="@google/gemini-cli",
        command=("gemini", "--yolo", "--skip-trust", "-m", "gemini-2.5-pro", "-p", TASK),
        tool="run_shell_command",
        variables={"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": "MOCK"},
        settings={".gemini/settings.json": json.dumps(_GEMINI_SETTINGS)},
    ),
    _opencode(
        "opencode",
        "opencode, Anthropic",
        "anthropic/claude-sonnet-4-5",
        {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "MOCK/v1"},
        {},
    ),
    _opencode(
        "opencode-gateway",
        "opencode, OpenAI gateway in its settings",
        "openai/gpt-5",
        {"OPENAI_API_KEY": KEY},
        {"openai": {"options": {"baseURL": "MOCK/v1"}}},
    ),
    Aider(
        name="aider",
        title="aider",
        package="aider-chat",
        command=("aider", "--model", "gpt-5", "--yes-always", "--no-git", "-m", TASK, "notes.txt"),
        tool=None,
        variables={"OPENAI_API_KEY": KEY, "OPENAI_API_BASE": "MOCK/v1"},
    ),
    Agent(
        name="mini-swe-agent",
        title="mini-swe-agent",
        package="mini-swe-agent",
        command=("mini", "--model", "openai/gpt-5", "--yolo", "--exit-immediately", "-t", TASK),
        tool="bash",
        last_command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
        variables={"OPENAI_API_KEY": KEY, "OPENAI_API_BASE": "MOCK/v1"},
        settings={".config/mini-swe-agent/.env": "MSWEA_CONFIGURED=true\n"},
    ),
    _vercel("anthropic", "Vercel AI SDK, Anthropic", "claude-sonnet-4-5"),
    _vercel("openai", "Vercel AI SDK, OpenAI", "gpt-5"),
]
