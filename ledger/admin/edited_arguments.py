"""Check the arguments that an approver gives in place of a model's."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ledger.errors import LedgerError
from ledger.log.json_value import JsonValue, to_json


def checked_edit(tool: str, arguments: Mapping[str, Any], schema: Any) -> JsonValue:
    """The arguments as they will run. With the tool's JSON Schema, they fit it, with defaults."""
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments is a {type(arguments).__name__}; give a dict, by name")
    try:
        given = json.loads(json.dumps(to_jsonable_python(dict(arguments)), allow_nan=False))
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise LedgerError(f"nothing was approved: the arguments are no JSON: {error}") from None
    if schema is not None:
        given = _with_defaults(given, schema, schema)
        if faults := "; ".join(_faults(given, schema)):
            raise LedgerError(f"nothing was approved: bad arguments for {tool}: {faults}")
    return to_json(given, sort_keys=True)


def _faults(given: Any, schema: Any) -> list[str]:
    # Only here, as they are slow to load.
    from jsonschema import Draft202012Validator as Validator
    from referencing import Registry

    # With a registry of its own, it fetches no address that a schema names.
    validator = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
    return [
        f"{'.'.join(map(str, fault.absolute_path)) or 'arguments'}: {fault.message}"
        for fault in validator.iter_errors(given)
    ]


def _with_defaults(value: Any, schema: Any, root: Any) -> Any:
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [_with_defaults(item, schema["items"], root) for item in value]
    if not isinstance(value, dict):
        return value
    known = schema.get("properties", {})
    defaults = {name: each["default"] for name, each in known.items() if "default" in each}
    return defaults | {n: _with_defaults(v, known.get(n, {}), root) for n, v in value.items()}
