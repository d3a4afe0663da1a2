"""Take what is known to be about other people out of one user's content."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ledger.log.store import Store
from ledger.queries.content.envelope import NOT_SEARCHED, without
from ledger.queries.content.named import named_values
from ledger.queries.run.history import History

WITHHELD = "[withheld]"
# Anything shorter is too common to be told from ordinary text, such as "ok" or the user "7".
_LEAST_ID_CHARS, _LEAST_TEXT_CHARS = 3, 6
_WORD = re.compile(r"\w(?:[\w.@+:|-]*\w)?")


class Masker:
    """Replaces other users' ids, and given texts, wherever they stand in a value."""

    def __init__(self, store: Store, user: str) -> None:
        known = store.select("SELECT DISTINCT user_id FROM run_rows WHERE user_id IS NOT NULL")
        ids = {str(id_).lower() for (id_,) in known if len(str(id_)) >= _LEAST_ID_CHARS}
        self._user, self._ids = user.lower(), ids - {user.lower()}
        self._ids_of_several_words = [id_ for id_ in self._ids if not _WORD.fullmatch(id_)]
        self.count = 0

    def masked(self, value: Any, texts: Iterable[str] = ()) -> Any:
        # A text is also looked for as it stands inside JSON.
        forms = {form for text in texts for form in (text, json.dumps(text)[1:-1])}
        return self._within(value, sorted(forms, key=len, reverse=True))

    def _within(self, value: Any, texts: list[str]) -> Any:
        if isinstance(value, list):
            return [self._within(item, texts) for item in value]
        if isinstance(value, dict):
            return {self._text(key, texts): self._within(v, texts) for key, v in value.items()}
        if isinstance(value, int) and str(value) in self._ids:
            return self._text(str(value), texts)
        return self._text(value, texts) if isinstance(value, str) else value

    def _text(self, text: str, texts: list[str]) -> str:
        before = text.count(WITHHELD)
        for foreign in texts:
            text = text.replace(foreign, WITHHELD)
        for id_ in self._ids_of_several_words:
            if id_ not in self._user and id_ in text.lower():
                text = re.sub(re.escape(id_), WITHHELD, text, flags=re.IGNORECASE)
        text = _WORD.sub(lambda word: self._word(word[0]), text)
        self.count += text.count(WITHHELD) - before
        return text

    def _word(self, word: str) -> str:
        if word.lower() == self._user:
            return word
        parts = [word.lower(), *re.split(r"[:|]", word.lower())]
        return word if self._ids.isdisjoint(parts) else WITHHELD


def outputs_of(history: History) -> Iterator[str]:
    """The texts that a sub-run could have handed up to its parent."""
    for _, kind, digest in named_values(history.entries):
        if kind in ("result", "reply", "error"):
            value = history.content(digest)["value"]
            yield from _texts_in(
                without(NOT_SEARCHED | {"model"}, value) if kind == "reply" else value
            )


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif isinstance(value, str) and len(value) >= _LEAST_TEXT_CHARS:
        yield value
