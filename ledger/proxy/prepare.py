"""Get a command ready to run behind the proxy, for `exec` and `replay` alike."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.proxy.agents import any_program, aws_sdks, gemini_cli
from ledger.proxy.agents.registry import find_agent
from ledger.proxy.child import Command
from ledger.proxy.launch import Launch
from ledger.proxy.listener import Listener
from ledger.proxy.routes import FOLDER_PREFIX, Routes
from ledger.proxy.server import Warn
from ledger.proxy.shims import past_its_shim, write_shims
from ledger.proxy.upstreams import Outer, environment, read_upstreams


class Prepared(NamedTuple):
    """A command that is pointed at a proxy, and what that proxy is to serve."""

    command: Command
    launch: Launch
    listener: Listener
    routes: Routes

    def environment(self, run_id: str | None) -> dict[str, str]:
        self.launch.outer.run_id = run_id
        return self.launch.environment


@contextmanager
def prepared(
    command: Command, outer: Outer, warn: Warn, *, is_strict: bool = False
) -> Iterator[Prepared]:
    """The proxy of `outer` is left out of the way. Strictly, a way around ours is an error."""
    with ExitStack() as opened:
        try:
            listener = opened.enter_context(closing(Listener()))
            folder = opened.enter_context(tempfile.TemporaryDirectory("", FOLDER_PREFIX))
            ready = _pointed(command, outer, listener, Path(folder), warn, is_strict=is_strict)
        except OSError as error:
            raise LedgerError(
                f"cannot set up the proxy: {error}; check that TMPDIR is writable and has room"
            ) from None
        try:
            yield ready
        finally:
            try:
                gemini_cli.keep_what_it_saved(ready.routes.folder)
            except OSError as error:
                warn(f"warning: cannot keep what Gemini CLI saved in its home ({error})")


def _pointed(
    command: Command, outer: Outer, listener: Listener, folder: Path, warn: Warn, *, is_strict: bool
) -> Prepared:
    given, words = outer.users_own(os.environ), command.words
    upstreams = read_upstreams(outer.upstreams, given)
    routes = Routes(listener.url, folder, upstreams)
    variables = environment(listener.url, upstreams, None, given)
    path = write_shims(routes.folder, given.get("PATH", os.defpath))
    agent, at = find_agent(words) or (None, 1)
    program, variables["PATH"] = past_its_shim(words[0], path) if agent else (words[0], path)
    launch = Launch(routes, words[at:], variables)
    launch.outer.folder, launch.outer.is_strict = str(folder), is_strict
    any_program.point_other_variables(launch)
    any_program.keep_keys_at_their_gateways(launch)
    aws_sdks.point(launch, may_use_boto3=agent is None)
    if agent is None:
        any_program.point(launch, words[0], warn)
    else:
        agent.point(launch)
    if is_strict and launch.bypasses:
        raise LedgerError(f"--strict refuses to start: {'. '.join(launch.bypasses)}")
    for bypass in launch.bypasses:
        warn(f"warning: {bypass}")
    pointed = command._replace(words=[program, *words[1:at], *launch.arguments])
    return Prepared(pointed, launch, listener, routes)
