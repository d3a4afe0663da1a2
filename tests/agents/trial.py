"""Run one agent through one scenario under `exec`, and print what went wrong as a JSON list.

It is started inside the network namespace, where it also serves the mock.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.agents.install import program_folders
from tests.agents.mock_model import RATES, MockModel
from tests.agents.programs import AGENTS, QUIET
from tests.agents.scenarios import SCENARIOS
from tests.support.provider import serving

_SOURCE = Path(__file__).parents[2]
_PROJECT = "project"
_PRICES = [
    f"--price={model}={input_},{output},cached_input={cached}"
    for model, (input_, cached, output) in RATES.items()
]
_EXIT_HALTED = 3
_LONGEST_SECONDS = 120


def run_trial(agent, scenario, installed, folder):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("An agent may run only where loopback is the only network; use: make agents")
    home, mock = folder / "home", MockModel(agent, scenario)
    with serving() as server:
        server.script = mock
        users_files = {
            f"{_PROJECT}/notes.txt": "Some notes.\n",
            **{path: text.replace("MOCK", server.url) for path, text in agent.settings.items()},
        }
        for path, text in users_files.items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)
        command = [word.replace("INSTALLED", str(installed)) for word in agent.command]
        with open(folder / "output.txt", "w") as output:
            exit_code = _haltledger(
                folder,
                *("exec", "--preset", "coding", *_PRICES, *scenario.flags, "--", *command),
                cwd=home / _PROJECT,
                env=_environment(agent, installed, home, server.url),
                stdout=output,
                stderr=output,
            ).returncode
    requests = [{"path": request.path, "body": request.body} for request in server.requests]
    (folder / "requests.json").write_text(json.dumps(requests, indent=1, default=repr))
    return [
        *(f"the mock rejected a request: {why}" for why in dict.fromkeys(mock.rejections)),
        *_ledger_faults(folder, scenario, mock.account(), exit_code),
        *_file_faults(home, scenario, users_files),
    ]


def _environment(agent, installed, home, mock_url):
    """Built from nothing, so that no real key or setting can reach an agent."""
    (temporary := home.with_name("tmp")).mkdir()
    return {
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PATH": os.pathsep.join([*map(str, program_folders(installed)), os.environ["PATH"]]),
        "PYTHONPATH": str(_SOURCE),
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        **QUIET,
        **{name: value.replace("MOCK", mock_url) for name, value in agent.variables.items()},
    }


def _haltledger(folder, *arguments, **options):
    command = [sys.executable, "-m", "cli", "--db", folder / "ledger.db", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=_LONGEST_SECONDS, **options)


def _ledger_faults(folder, scenario, account, exit_code):
    if exit_code != (_EXIT_HALTED if scenario.reason else 0):
        yield f"exec exited with {exit_code}"
    listed = _haltledger(folder, "runs", "--json", capture_output=True)
    if len(runs := json.loads(listed.stdout or "[]")) != 1:
        yield f"the ledger has {len(runs)} runs"
        return
    [run] = runs
    ending = ("halted", scenario.reason) if scenario.reason else ("completed", run["reason"])
    if (run["status"], run["reason"]) != ending:
        yield f"the run is {run['status']} ({run['reason']})"
    if scenario.failed_tools not in (None, run["failed_tool_calls"]):
        yield f"{run['failed_tool_calls']} tools count as failed, not {scenario.failed_tools}"
    for key, served in account.items():
        if run[key] != served:
            yield f"{key} is {run[key]} in the ledger, and {served} at the mock"
    limit, billed = scenario.limit_micros, account["cost_micros"]
    if limit and not limit // 3 < billed <= limit:
        yield f"the mock billed {billed} micro-dollars under a limit of {limit}"
    if (audit := _haltledger(folder, "audit", capture_output=True, text=True)).returncode:
        yield f"the audit failed: {audit.stdout}{audit.stderr}"


def _file_faults(home, scenario, users_files):
    for path, text in users_files.items():
        if not (home / path).exists() or (home / path).read_text() != text:
            yield f"the user's {path} was changed"
    written = {
        path.name: path.read_text() if path.is_file() else None
        for path in (home / _PROJECT).iterdir()
        # aider keeps its history in the project.
        if f"{_PROJECT}/{path.name}" not in users_files and not path.name.startswith(".aider.")
    }
    if written != scenario.files:
        yield f"the tools wrote {written}, not {scenario.files}"


if __name__ == "__main__":
    agent_name, scenario_name, *paths = sys.argv[1:]
    [agent] = (agent for agent in AGENTS if agent.name == agent_name)
    [scenario] = (scenario for scenario in SCENARIOS if scenario.name == scenario_name)
    print(json.dumps(run_trial(agent, scenario, *map(Path, paths))))
