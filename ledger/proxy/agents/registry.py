"""The coding agents that we know, and how a command line names one."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ledger.proxy.agents import aider, claude_code, codex, gemini_cli, mini_swe_agent, opencode
from ledger.proxy.launch import Launch


class Agent(NamedTuple):
    """`names` are its programs, packages and modules. `point` changes a launch of it."""

    names: tuple[str, ...]
    point: Callable[[Launch], None]


AGENTS = (
    Agent(("claude", "@anthropic-ai/claude-code"), claude_code.point),
    Agent(("codex", "@openai/codex"), codex.point),
    Agent(("gemini", "@google/gemini-cli"), gemini_cli.point),
    Agent(("opencode", "opencode-ai"), opencode.point),
    Agent(("aider", "aider-chat"), aider.point),
    Agent(("mini", "mini-swe-agent", "minisweagent"), mini_swe_agent.point),
)
# These run a package that need not be installed, so no shim of the agent's own is met.
PACKAGE_RUNNERS = ("npx", "bunx", "uvx")
# `env`, `timeout` and the like are not here: they search PATH, and so find a shim.
_RUNNERS = re.compile(r"p?npx|bunx?|p?npm|yarn|node|uvx?|pipx|poetry|python[\d.]*")
_RUNNER_VERBS = ("exec", "dlx", "x", "run", "tool")
_RUNNER_OPTIONS_WITH_VALUE = ("-p", "--package", "--from", "--with", "--python", "--spec")


def find_agent(words: Sequence[str]) -> tuple[Agent, int] | None:
    """The agent that a command starts, and the place of its first argument."""
    at = 0
    if _RUNNERS.fullmatch(os.path.basename(words[0])):
        at = 1
        while at < len(words) and (words[at].startswith("-") or words[at] in _RUNNER_VERBS):
            at += 2 if words[at] in _RUNNER_OPTIONS_WITH_VALUE else 1
    if at >= len(words):
        return None
    first = at + 1
    if os.path.basename(words[0]) == "npm" and "--" not in words[:at]:
        if list(words[first : first + 1]) != ["--"]:  # it would take our options for its own
            return None
        first += 1
    for agent in AGENTS:
        if any(_is_named(words[at], name) for name in agent.names):
            return agent, first
    return None


def _is_named(word: str, name: str) -> bool:
    """By a path, with or without a version, or as a file in its package."""
    is_in_package = f"/node_modules/{name}/" in os.path.realpath(word) and os.path.isfile(word)
    return is_in_package or bool(re.fullmatch(rf"(.*/)?{re.escape(name)}((@|==)[^/]*)?", word))
