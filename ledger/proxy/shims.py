"""Point an agent that the command starts later, as a shell script does.

Each installed agent gets a stand-in of its name at the front of PATH. That runs this module, which
points the agent by the settings of that moment, and then becomes the agent.
"""

import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from ledger.errors import LedgerError
from ledger.proxy.agents.any_program import keep_keys_at_their_gateways
from ledger.proxy.agents.registry import AGENTS, PACKAGE_RUNNERS, find_agent
from ledger.proxy.launch import Launch
from ledger.proxy.routes import FOLDER_PREFIX, Routes
from ledger.proxy.upstreams import read_outer

_NAMES = [name for agent in AGENTS for name in agent.names]
_SHELL_SCRIPT = re.compile(rb"#!.*sh\b")
_MOST_AGENT_DEPTH = 4

# -I keeps the working directory, and the program's own PYTHON variables, out of our imports.
_CODE = "import sys; sys.path[:0] = {!r}; from ledger.proxy.shims import main; main()"
_AGENT_SCRIPT = '#!/bin/sh\nexec {start} "$@"\n'
# Most uses of a package runner start no agent, and need not wait for Python.
_RUNNER_SCRIPT = """#!/bin/sh
case "$*" in {patterns}) exec {start} "$@" ;; esac
PATH=${{PATH%%{entry}*}}${{PATH#*{entry}}}
exec {name} "$@"
"""


def write_shims(folder: Path, path: str) -> str:
    """Return `path` with the shims in front. Each has its own folder, so that it can be dropped."""
    path, folders = without_shims(path), []
    code = _CODE.format([str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)])
    for name in *(name for name in _NAMES if "/" not in name), *PACKAGE_RUNNERS:
        if shutil.which(name, path=path) is None:
            continue
        shim = folder / f"shim-{name}" / name
        shim.parent.mkdir()
        start = shlex.join([sys.executable, "-I", "-c", code, name])
        script = _RUNNER_SCRIPT if name in PACKAGE_RUNNERS else _AGENT_SCRIPT
        patterns, entry = "|".join(f"*{each}*" for each in _NAMES), shlex.quote(f"{shim.parent}:")
        shim.write_text(script.format(start=start, patterns=patterns, entry=entry, name=name))
        shim.chmod(0o700)
        folders.append(str(shim.parent))
    return os.pathsep.join([*folders, path])


def without_shims(path: str, name: str | None = None) -> str:
    """Drop every shim from a PATH, or only the one for `name`."""

    def is_dropped(entry: Path) -> bool:
        is_shim = entry.parent.name.startswith(FOLDER_PREFIX)
        return is_shim and (name is None or entry.name == f"shim-{name}")

    return os.pathsep.join(entry for entry in path.split(os.pathsep) if not is_dropped(Path(entry)))


def past_its_shim(name: str, path: str, depth: int = 0) -> tuple[str, str]:
    """The real program, and its PATH. That keeps the shim, for an agent that starts itself.

    But a wrapper of the same name searches PATH again, and would come back for ever.
    """
    others = without_shims(path, name)
    program, is_wrapper = shutil.which(name, path=others) or name, True
    with suppress(OSError), open(program, "rb") as file:
        is_wrapper = bool(_SHELL_SCRIPT.match(file.readline(200)))
    return program, others if is_wrapper or depth >= _MOST_AGENT_DEPTH else path


def main() -> None:
    words, environment = sys.argv[1:], dict(os.environ)
    outer, found = read_outer(), find_agent(words)
    depth = outer.agent_depth if outer and outer.folder and found else _MOST_AGENT_DEPTH
    path = environment.get("PATH", os.defpath)
    program, environment["PATH"] = past_its_shim(words[0], path, depth)
    try:
        if outer and outer.folder and found:
            agent, at = found
            launch = Launch(Routes(outer.url, Path(outer.folder), {}), words[at:], environment)
            launch.outer.agent_depth += 1
            keep_keys_at_their_gateways(launch)
            agent.point(launch)
            words, environment = [*words[:at], *launch.arguments], launch.environment
            if outer.is_strict and launch.bypasses:
                raise LedgerError(f"--strict refuses {words[0]}: {'. '.join(launch.bypasses)}")
            for bypass in launch.bypasses:
                print(f"haltledger: warning: {bypass}", file=sys.stderr, flush=True)
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, words, environment)
    except (LedgerError, OSError) as error:
        print(f"haltledger: {error}", file=sys.stderr)
        sys.exit(2)
