"""A program that we do not know, such as one on the Vercel AI SDK, is pointed by its variables."""

from collections.abc import Callable

from ledger.proxy.launch import Launch
from ledger.proxy.upstreams import OTHER_VARIABLES


def point_other_variables(launch: Launch) -> None:
    """Where the user has set a second variable for a provider, it keeps its own upstream."""
    for provider, variables in OTHER_VARIABLES.items():
        for variable in variables:
            if address := launch.given.get(variable, "").strip():
                launch.set(variable, launch.route(provider, address, variable))


def point(launch: Launch, warn: Callable[[str], None]) -> None:
    pass
