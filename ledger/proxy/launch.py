"""One start of a program, as it is changed to send its requests to the proxy."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ledger.providers.registry import PROVIDERS
from ledger.proxy.routes import Routes
from ledger.proxy.upstreams import OUTER_VARIABLE, Outer, named_address, upstream_at


class Launch:
    """The arguments and environment to start with, and what could not be pointed at the proxy."""

    def __init__(
        self, routes: Routes, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self._routes, self.arguments = routes, list(arguments)
        self._environment = dict(environment)
        self.outer = Outer.model_validate_json(environment[OUTER_VARIABLE])
        self.given = self.outer.users_own(environment)  # as it would be without us
        self.home = Path(self.given.get("HOME") or Path.home())
        self.bypasses: list[str] = []

    @property
    def environment(self) -> dict[str, str]:
        return self._environment | {OUTER_VARIABLE: self.outer.model_dump_json()}

    def route(self, provider: str, address: object, source: str, **traits: Any) -> str:
        """The proxy's address for `address`, which the setting `source` gave. None is the usual."""
        address = self.outer.upstreams.get(str(address), address or "")
        if not address:
            traits.setdefault("url_by_key", self.outer.url_by_key.get(provider))
        upstream = upstream_at(provider, address, source)._replace(**traits)
        url = self._routes.add(provider, upstream) + PROVIDERS[provider].proxy_url_end
        self.outer.upstreams[url] = str(upstream.base)
        return url

    def route_from(self, provider: str, variables: Mapping[str, str], **traits: Any) -> str:
        """The proxy's address for the upstream that `variables` name for a provider."""
        variable, address = named_address(provider, variables)
        return self.route(provider, address, variable, **traits)

    def point(self, provider: str, url: str) -> None:
        self.set(PROVIDERS[provider].url_variable, url)

    def set(self, variable: str, value: str) -> None:
        self.outer.replaced[variable] = (value, self.given.get(variable))
        self._environment[variable] = value

    def note_loaded(self, variables: Mapping[str, object]) -> None:
        """The agent would pass these on from its settings. One that it starts must see them."""
        for name, (ours, theirs) in self.outer.replaced.items():
            self.outer.replaced[name] = (ours, str(variables.get(name) or "") or theirs)

    def bypass(self, setting: str, fix: str) -> None:
        self.bypasses.append(f"{setting} takes model calls around the proxy, unguarded; {fix}")

    def private_path(self, ending: str) -> Path:
        """A new name in a folder that only the user can open, and that goes with the proxy."""
        return self._routes.folder / f"{secrets.token_hex(4)}{ending}"

    def private_file(self, ending: str, text: str) -> str:
        file = self.private_path(ending)
        file.write_text(text, encoding="utf-8")
        return str(file)

    def has_flag(self, *names: str) -> bool:
        return any(word.partition("=")[0] in names for word in self._options)

    def values(self, *names: str) -> list[str]:
        """What each use of an option was given."""
        return [value for _, _, value in self._uses(names)]

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def take(self, *names: str) -> list[str]:
        """Remove an option from the arguments, and return its values."""
        values = self.values(*names)
        for start, end, _ in reversed(self._uses(names)):
            del self.arguments[start:end]
        return values

    def add_after(self, names: Sequence[str], words: Sequence[str]) -> None:
        """Put `words` after the last use of an option, or first if it is not used."""
        at = max((end for _, end, _ in self._uses(names)), default=0)
        self.arguments[at:at] = words

    def add_last(self, words: Sequence[str]) -> None:
        at = len(self._options)
        self.arguments[at:at] = words

    @property
    def _options(self) -> list[str]:
        return self.arguments[: [*self.arguments, "--"].index("--")]

    def _uses(self, names: Sequence[str]) -> list[tuple[int, int, str]]:
        words, uses = self._options, []
        for at, word in enumerate(words):
            name, equals, value = word.partition("=")
            if word in names and at + 1 < len(words):
                uses.append((at, at + 2, words[at + 1]))
            elif equals and name in names:
                uses.append((at, at + 1, value))
            elif word[:2] in names and word[2:]:
                uses.append((at, at + 1, word[2:]))
        return uses
