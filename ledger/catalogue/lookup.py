"""Find a name's entry among the bundled prices and those of an update."""

import dataclasses
import re
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ledger.catalogue.names import is_about, split_prefix, without_context_size
from ledger.catalogue.updates import Update, is_superseded, read_update, update_path
from projections.values import MAX_LABEL_CHARS, suggest

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

LOCAL = "local"  # as a provider: a server with no public prices
_BEDROCK_ARN = re.compile(r"^arn:[^/]*:(foundation-model|inference-profile)/")
_COMPACT_DATE = re.compile(r"-(20\d\d)([01]\d)([0-3]\d)(?=$|[-:])")


class Found(NamedTuple):
    provider: "Provider | None" = None
    model: "ModelInfo | None" = None


class Catalogue:
    """Each provider's entries, the newer data first. The older fills in what that lacks."""

    def __init__(self, snapshot: "DataSnapshot", update: Update | None) -> None:
        self.snapshot, self.update = snapshot, update
        self.is_update_superseded = update is not None and (
            # The application may run genai-prices' updater itself.
            snapshot.timestamp.astimezone() > update.kept.fetched_at
            if snapshot.from_auto_update
            else is_superseded(update, snapshot.providers)
        )
        updated = update.providers if update else []
        self._updated = {id(model) for provider in updated for model in provider.models}
        self.providers = {provider.id: provider for provider in snapshot.providers}
        for provider in updated:
            bundled = self.providers.get(provider.id, provider)
            newer, older = (bundled, provider) if self.is_update_superseded else (provider, bundled)
            ids = {model.id for model in newer.models}
            self.providers[provider.id] = dataclasses.replace(
                newer,
                models=[*newer.models, *(model for model in older.models if model.id not in ids)],
                model_match=newer.model_match or older.model_match,
                fallback_model_providers=newer.fallback_model_providers
                or older.fallback_model_providers,
            )
        self.find = lru_cache(maxsize=1024)(self._find)

    def is_from_update(self, model: "ModelInfo") -> bool:
        return id(model) in self._updated

    def _find(
        self, name: str, address: str | None, last_resort: str | None, provider: str | None
    ) -> Found:
        """`provider` comes first, then the host of `address`, then what the name itself says."""
        if provider == LOCAL:
            return Found()
        name = _BEDROCK_ARN.sub("", without_context_size(name[:MAX_LABEL_CHARS]).lower())
        prefixed = split_prefix(name)
        # A known provider has its own prices. Another's for the same name would be a guess.
        if known := self.providers.get(provider) if provider else self._at(address):
            model = self._entry(known, name, at_its_provider=True)
            if model is None and prefixed and prefixed[0] == known.id:
                model = self._entry(known, prefixed[1], at_its_provider=True)
            return Found(known, model)
        # Only Bedrock speaks its formats, so its prices come first at a private endpoint too.
        for each in sorted(self.providers.values(), key=lambda p: not p.id == last_resort == "aws"):
            claims = each.id == last_resort or (
                each.model_match and each.model_match.is_match(name)
            )
            if claims and (model := self._entry(each, name, at_its_provider=False)):
                return Found(each, model)
        if prefixed and (found := self._find(prefixed[1], None, None, prefixed[0])).model:
            return found
        return Found()

    def _at(self, address: str | None) -> "Provider | None":
        every = self.providers.values() if address else ()
        return next((each for each in every if re.match(each.api_pattern, address or "")), None)

    def _entry(
        self, provider: "Provider", name: str, *, at_its_provider: bool
    ) -> "ModelInfo | None":
        resold = filter(None, map(self.providers.get, provider.fallback_model_providers or ()))
        models = [model for each in (provider, *resold) for model in each.models]
        for spelling in name, _COMPACT_DATE.sub(r"-\1-\2-\3", name):
            for model in models:
                if is_about(model, spelling, at_its_provider=at_its_provider):
                    return model
        return None


_loaded: dict[object, Catalogue] = {}


def current_catalogue() -> Catalogue:
    """The prices in force. It reads the update's file again only when that has changed."""
    from genai_prices.data_snapshot import get_snapshot  # half a second, so not before it is needed

    snapshot, path, stamp = get_snapshot(), update_path(), None
    with suppress(OSError):
        status = path.stat()
        stamp = (path, status.st_ino, status.st_mtime_ns, status.st_size)
    key = (id(snapshot), stamp)
    if (catalogue := _loaded.get(key)) is None:
        catalogue = Catalogue(snapshot, read_update(path) if stamp else None)
        _loaded.clear()
        _loaded[key] = catalogue
    return catalogue


def checked_provider(name: str | None) -> str | None:
    """The catalogue's id of a provider that a person named."""
    if name is None:
        return None
    known, given = [*current_catalogue().providers, LOCAL], str(name).strip().lower()
    if given in known:
        return given
    if prefixed := split_prefix(f"{given}/model"):
        return prefixed[0]
    raise ValueError(f"the catalogue has no provider {name!r}; {suggest(given, known)}")
