"""Run real coding agents under `haltledger exec` against a mock model, and print the results."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.agents.install import install, installed_version
from tests.agents.programs import AGENTS
from tests.agents.scenarios import SCENARIOS

# A network with only loopback, and process ids of its own so that nothing outlives a trial.
OFFLINE = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"),
)
PASSED, FAILED, NO_TOOLS = "ok", "FAILED", "n/a"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.agents", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".agents"), help="where to install")
    for flag, choices in ("--agent", AGENTS), ("--scenario", SCENARIOS):
        parser.add_argument(flag, action="append", choices=[choice.name for choice in choices])
    parser.add_argument("--keep", action="store_true", help="keep the files of a trial that passes")
    given = parser.parse_args()
    agents, scenarios = _chosen(AGENTS, given.agent), _chosen(SCENARIOS, given.scenario)
    folder = given.folder.resolve()

    _check_machine()
    install({agent.package for agent in agents}, folder, OFFLINE)
    _print_row("Agent", "Version", *(scenario.name for scenario in scenarios))
    print("|---" * (2 + len(scenarios)) + "|")
    has_failed = False
    for agent in agents:
        results = [_result(agent, scenario, folder, given.keep) for scenario in scenarios]
        _print_row(agent.title, installed_version(agent.package, folder), *results)
        has_failed |= FAILED in results
    return int(has_failed)


def _chosen(choices, names):
    return [choice for choice in choices if not names or choice.name in names]


def _check_machine():
    for program in "unshare", "node", "npm":
        if shutil.which(program) is None:
            sys.exit(f"This needs Linux with unshare, ip, Node and npm; {program} is missing.")
    if subprocess.run([*OFFLINE, "true"]).returncode:
        sys.exit("Cannot make a network namespace; install ip, and allow user namespaces.")


def _result(agent, scenario, installed, keeps_files):
    if scenario.needs_tools and agent.tool is None:
        return NO_TOOLS
    # Outside the source tree, since agents read the settings of the folders above their own.
    folder = tempfile.mkdtemp(prefix=f"haltledger-{agent.name}-{scenario.name}-")
    trial = sys.executable, "-m", "tests.agents.trial", agent.name, scenario.name, installed, folder
    ended = subprocess.run([*OFFLINE, *trial], stdout=subprocess.PIPE)
    faults = ["the trial did not finish"] if ended.returncode else json.loads(ended.stdout)
    if faults or keeps_files:
        print(f"{agent.name}, {scenario.name}: see {folder}", *faults, sep="\n  ", file=sys.stderr)
    else:
        shutil.rmtree(folder)
    return FAILED if faults else PASSED


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
