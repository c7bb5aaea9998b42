"""Lists and objects within a cell, as they were before a table held them."""

import ast
import io
import json
import tokenize
from contextlib import suppress
from typing import Any

import pyarrow

from ..errors import RecipeError

_UNPARSABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
_NUMPY_DIGITS = 8  # the most decimals that it prints in an array of numbers
_LOST = "Save the data as JSON Lines or Parquet."


class Struct(dict[str, Any]):
    """An object that a table's schema has shaped: its keys are in the schema's order, and 2 may have become 2.0."""


def without_nulls(value: Any, kind: type | None = None) -> Any:
    """Take out the keys whose value is None. A table's one schema gives every object the keys of all others.

    Objects keep their class, or become of this `kind`.
    """
    if isinstance(value, dict):
        return (kind or type(value))((key, without_nulls(one, kind)) for key, one in value.items() if one is not None)
    return [without_nulls(one, kind) for one in value] if isinstance(value, list) else value


def from_arrow(value: Any, kind: Any) -> Any:
    """Give a cell of that type without the nulls of its schema, and with maps and JSON as objects."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if pyarrow.types.is_struct(kind):
        parts = (part for part in kind if value[part.name] is not None)
        return Struct((part.name, from_arrow(value[part.name], part.type)) for part in parts)
    if pyarrow.types.is_map(kind):
        return {key: from_arrow(item, kind.item_type) for key, item in value}
    return [from_arrow(item, kind.value_type) for item in value] if isinstance(value, list) else value


def parse(text: str) -> Any:
    """Read a list or an object that is written as JSON, or as Python or NumPy print it. Return None for other text."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    with suppress(*_UNPARSABLE):
        return json.loads(text)
    try:
        tokens = [token for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
        source = " ".join(map(_with_comma, tokens, [*tokens[1:], tokens[0]]))
        value = _evaluate(ast.parse(source.removesuffix(","), mode="eval").body)
    except RecipeError:
        raise
    except _UNPARSABLE:
        return None
    # What NumPy has printed was the cell of a schema.
    return without_nulls(value, Struct) if any(token.string == "array" for token in tokens) else value


def _with_comma(token: tokenize.TokenInfo, following: tokenize.TokenInfo) -> str:
    """NumPy prints the items of the outermost array with only space between them."""
    ends_item = token.type == tokenize.STRING or token.string in ("}", ")", "...")
    starts_item = following.type == tokenize.STRING or following.string in ("{", "array", "...")
    return token.string + "," * (ends_item and starts_item)


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(_evaluate, items))
        case ast.Dict(keys, values):
            return dict(zip(map(ast.literal_eval, keys), map(_evaluate, values), strict=True))  # type: ignore[arg-type]
        case ast.Call(ast.Name("array"), [items]):
            numbers = _evaluate(items)
            if any(isinstance(one, float) and round(one, _NUMPY_DIGITS - 1) != one for one in numbers):
                raise RecipeError(f"has numbers that NumPy rounded as the table was written. {_LOST}")
            return numbers
        case ast.Call(ast.Attribute(ast.Name("np")), [number]):
            return _evaluate(number)
        case ast.Name("nan"):
            return None
        case ast.Constant(value) if value is ...:
            raise RecipeError(f"has `...` where NumPy left items out as the table was written. {_LOST}")
    return ast.literal_eval(node)
