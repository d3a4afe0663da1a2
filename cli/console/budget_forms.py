"""A budget, an override and the breaker as the fields of a form, and back.

What a form has no field for keeps the value that it had.
"""

from collections.abc import Mapping
from datetime import datetime, tzinfo
from typing import Any, TypeVar

from pydantic import ValidationError

from cli.options import first_mistake
from cli.time_options import local
from projections.shared.settings import Breaker, Budget, Override
from projections.values import Setting
from projections.zero import is_zero

S = TypeVar("S", bound=Setting)
Fields = Mapping[str, str]

LABELS = {
    "name": "Name",
    "per": "Separately for",
    "max_cost": "Most dollars",
    "max_runs": "Most runs",
    "period": "Period",
    "window": "Window",
    "timezone": "Time zone",
    "warn_at": "Warn at this share",
    "enforce": "Refuse calls at the limit, and do not only observe",
    "require_key": "Refuse a run that has no such user, route or tag",
    "blocked": "Block it",
    "until": "Until",
    "max_average_steps": "Most steps a run, on average",
    "max_cost_per_hour": "Most dollars an hour",
    "min_runs": "Fewest runs to judge by",
    "cool_down": "Close again after",
}
_LIMITS = ("max_cost", "max_runs")
_BUDGET_TEXTS = (*_LIMITS, "period", "window", "timezone", "warn_at")
_BREAKER_TEXTS = ("max_average_steps", "max_cost_per_hour", "window", "min_runs", "cool_down")


def fields_of(setting: Setting) -> dict[str, str]:
    """As a browser would send them: a box that is not ticked is left out."""
    dumped = setting.model_dump(mode="json")
    return {name: str(value) for name, value in dumped.items() if value not in (None, False)}


def override_fields(override: Override | None) -> dict[str, str]:
    if override is None:
        return {}
    return fields_of(override) | {"until": _local_minute(override.until) if override.until else ""}


def budget_from(form: Fields, old: Budget | None) -> Budget:
    """A budget keeps its name and its `per`, since another `per` would drop what it has counted."""
    given = _texts(form, _BUDGET_TEXTS if old else ("name", "per", *_BUDGET_TEXTS))
    return _built(Budget, old, given | {name: name in form for name in ("enforce", "require_key")})


def override_from(form: Fields, old: Override | None, zone: tzinfo) -> Override:
    """A block takes the place of the limits, which the form still shows from before."""
    limits = () if "blocked" in form else _LIMITS
    given = dict.fromkeys(_LIMITS) | _texts(form, (*limits, "until"))
    if old and old.until and given["until"] == _local_minute(old.until):
        given["until"] = old.until  # whose seconds the field does not show
    elif given["until"]:
        try:
            until = datetime.fromisoformat(given["until"])
        except ValueError:
            raise ValueError(f"{LABELS['until']}: give a time such as 2027-01-31T18:00") from None
        given["until"] = until if until.tzinfo else until.replace(tzinfo=zone)
    return _built(Override, old, given | {"blocked": "blocked" in form})


def breaker_from(form: Fields, old: Breaker | None) -> Breaker:
    return _built(Breaker, old, _texts(form, _BREAKER_TEXTS) | {"window": form.get("window", "")})


def _texts(form: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    texts = {name: form.get(name, "").strip() or None for name in names}
    for name, text in texts.items():
        if name.startswith("max_") and is_zero(text):
            raise ValueError(
                f"{LABELS[name]}: 0 is not a limit. Leave it empty for none; to allow nothing, "
                "block a key or open the breaker"
            )
    return texts


def _built(kind: type[S], old: S | None, given: Mapping[str, Any]) -> S:
    try:
        return kind.model_validate({**(dict(old) if old else {}), **given})
    except ValidationError as error:
        spelt = {name: f'"{label}"' for name, label in LABELS.items()}
        spelt |= {"require_key": "refusing a run with no key"}
        raise ValueError(first_mistake(error, spelt)) from None


def _local_minute(at: datetime) -> str:
    return f"{local(at):%Y-%m-%dT%H:%M}"
