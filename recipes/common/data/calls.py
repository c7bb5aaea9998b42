"""Undoes what a table's one schema does to tool calls, as far as the row's own tools tell how they were."""

from collections import Counter
from datetime import date
from typing import Any

from .nested import Struct

_UNSURE = (
    "tool calls that may differ from those written (a table gives all calls one schema, which turns 2 into 2.0,"
    " reorders arguments and hides those that were null; they now follow their `tools` where that tells, but only"
    " JSON Lines keeps calls as they are)"
)
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")
_OF_ITS_TYPE = ("default", "const", "enum", "examples", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def restore(messages: list[dict[str, Any]], tools: Any, notes: Counter[str]) -> None:
    """Give arguments the order, integers and nulls that their tool declares, in place. Count those left in doubt."""
    _restore_declarations(tools)
    functions = [_part(tool, "function") or tool for tool in (tools if isinstance(tools, list) else [tools])]
    declared = {str(function.get("name")): function.get("parameters") for function in functions}
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(call["arguments"], Struct):
            schema = declared.get(str(call["name"]))
            arguments = call["arguments"] = _as_declared(call["arguments"], schema)
            notes[_UNSURE] += _is_in_doubt(arguments) or arguments.keys() != _part(schema, "properties").keys()


def _restore_declarations(value: Any) -> None:
    """Restore the integers in the tools themselves, such as a parameter's default."""
    if isinstance(value, Struct):
        value.update({key: _as_declared(value[key], value) for key in _OF_ITS_TYPE if key in value})
        value.update({key: _as_declared(value[key], {"type": "integer"}) for key in _COUNTS if key in value})
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _restore_declarations(item)


def _as_declared(value: Any, schema: Any) -> Any:
    """Shape a value as its JSON Schema says."""
    if isinstance(value, list):
        return [_as_declared(item, _declared(schema, "items") or schema) for item in value]
    if isinstance(value, Struct):
        known, required = _declared(schema, "properties"), _declared(schema, "required", list)
        nulls = [key for key in known if key in required and key not in value and "null" in _types(known[key])]
        value = {**value, **dict.fromkeys(nulls)}
        order = known if value.keys() <= known.keys() else value
        return Struct((key, _as_declared(value[key], known.get(key))) for key in order if key in value)
    types = _types(schema)
    return int(value) if _is_whole(value) and "integer" in types and "number" not in types else value


def _choices(schema: Any) -> list[Any]:
    return [schema, *(_part(schema, "anyOf", list) or _part(schema, "oneOf", list))]


def _declared(schema: Any, key: str, kind: type = dict) -> Any:
    """Give an entry of a schema, or of the first of its alternatives that has it."""
    return next(filter(None, (_part(one, key, kind) for one in _choices(schema))), kind())


def _types(schema: Any) -> list[str]:
    return [kind for one in _choices(schema) for kind in _part(one, "type", list) or [_part(one, "type", str)]]


def _is_in_doubt(value: Any) -> bool:
    if isinstance(value, dict):
        return (isinstance(value, Struct) and len(value) > 1) or any(map(_is_in_doubt, value.values()))
    return any(map(_is_in_doubt, value)) if isinstance(value, list) else _is_whole(value) or isinstance(value, date)


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53  # a larger one has lost digits


def _part(schema: Any, key: str, kind: type = dict) -> Any:
    """Give an entry of a declaration, or an empty one if it is missing or of another kind."""
    return found if isinstance(schema, dict) and isinstance(found := schema.get(key), kind) else kind()
