"""A conversation, however it was saved, as a list of `{"role": ..., "content": ...}`."""

import ast
import json
from typing import Any

from ..errors import RecipeError

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def read(cell: Any) -> list[Message] | str:
    """A cell that is plain text comes back as it is."""
    if isinstance(cell, str):
        parsed = _parse(cell)
        if not (isinstance(parsed, list) and parsed and isinstance(parsed[0], dict) and "role" in _renamed(parsed[0])):
            return cell
        cell = parsed
    if not isinstance(cell, list):
        raise RecipeError(f"has a {type(cell).__name__} in place of a list of messages.")
    return [_message(message, number) for number, message in enumerate(cell, start=1)]


def _parse(text: str) -> Any:
    """A table holds a list as JSON, or as Python's text for it if pandas wrote the table."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith("[") else ():
        try:
            return parse(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def _renamed(message: dict[Any, Any]) -> Message:
    """Parquet gives every message the keys of all others, with None."""
    named = {str(key).strip().lower(): value for key, value in message.items() if value is not None}
    return {_KEYS.get(key, key): value for key, value in named.items()}


def _message(given: Any, number: int) -> Message:
    message = _renamed(given) if isinstance(given, dict) else {}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise RecipeError(f"has no `role` or no `content` in message {number}.")
    role = str(message["role"]).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise RecipeError(f"has the role {role[:40]!r} in message {number}. Use system, user, assistant or tool.")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if isinstance(content, list | dict):
        raise RecipeError(f"has something other than text as the content of message {number}.")
    return message | {"role": role, "content": str(content).replace("\r\n", "\n")}
