"""A conversation and its tools, however they were saved, as the lists that a chat template takes."""

import json
import re
from collections import Counter
from typing import Any

from ..errors import RecipeError
from . import calls, nested

Message = dict[str, Any]

_PAIR = ("prompt_column", "completion_column")
_OBJECTS = ("tools_column", "chat_template_kwargs")
PARTS = ("messages_column", *_PAIR, "history", *_OBJECTS)  # the kinds of cells that `read` takes

_KEYS = {
    "from": "role",  # ShareGPT's
    "value": "content",
    "function_call": "tool_calls",  # OpenAI's former name
    **dict.fromkeys(("train", "training", "loss", "loss_mask"), "weight"),  # other trainers' names
}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_LIKE_MESSAGES = re.compile(rf"""\s*\[\s*'?\{{.*?['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLES)})['"]""", re.I | re.S)
# A tool's description may hold anything under these, also null or JSON's text.
_VALUES = ("default", "const", "enum", "example", "examples", "description")
_KEPT_AS_TEXT = "prompts or completions that look like messages read as text (for turns, save lists in JSON Lines)"


def read(cells: dict[str, Any], is_table: bool, notes: Counter[str]) -> dict[str, Any]:
    """Give the lists and objects in a row's cells, which go by the kinds in `PARTS`. Plain text stays as it is.

    `is_table` says that the file, like a CSV, has only text in which to hold a list.
    """
    row = dict(cells)
    for kind, cell in cells.items():
        if kind in _OBJECTS:
            row[kind] = _objects(cell)
        elif kind == "history":
            row[kind] = _history(cell)
        elif kind not in _PAIR or not isinstance(cell, str):
            row[kind] = _messages(cell)
    if spelt := [kind for kind in _PAIR if isinstance(row.get(kind), str) and _LIKE_MESSAGES.match(row[kind])]:
        if is_table:
            row |= _pair_of_table(row)
        elif len(spelt) == len(_PAIR):
            _refuse_if_ambiguous(row)
        notes[_KEPT_AS_TEXT] += sum(isinstance(row[kind], str) for kind in spelt)
    turns = [one for kind, cell in row.items() if kind not in _OBJECTS and isinstance(cell, list) for one in cell]
    calls.restore(turns, row.get("tools_column", []), notes)
    return row


def _pair_of_table(row: dict[str, Any]) -> dict[str, Any]:
    """Read a prompt and a completion as turns. A completion that holds another conversation stays text."""
    pair = {kind: _messages(row[kind]) for kind in _PAIR if isinstance(row.get(kind), str)}
    if not _continues(*((row | pair).get(kind, "") for kind in _PAIR)):
        pair.pop("completion_column", None)
    return pair


def _refuse_if_ambiguous(row: dict[str, Any]) -> None:
    try:
        prompt, completion = (_messages(row[kind]) for kind in _PAIR)
    except RecipeError:  # what is no valid list is text
        return
    if isinstance(prompt, list) and _continues(prompt, completion):
        raise RecipeError(
            "has a prompt and a completion that are text, but spell out the turns of one conversation. If they are"
            " turns, save them as lists. If that text is to be learnt, make the completion a list of one message,"
            ' as in [{"role": "assistant", "content": TEXT}].'
        )


def _continues(prompt: list[Message] | str, completion: list[Message] | str) -> bool:
    """Tell whether a completion is turns that go on from the prompt, or repeat it, and do not just ask anew."""
    if isinstance(completion, str):
        return False
    last = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt[-1]
    turns = [one for one in completion if one["role"] not in ("system", "developer")]
    repeats = last["content"].strip() in [one["content"].strip() for one in turns]
    return bool(turns) and (repeats or (last["role"], turns[0]["role"]) != ("user", "user"))


def _history(cell: Any) -> list[Message]:
    """Give the turns in Alpaca's pairs of an earlier question and its answer."""
    pairs = _as_object(cell)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str | int | float) for text in pair)
        for pair in pairs
    ):
        raise RecipeError(
            f"has {str(cell)[:40]!r} as its `history`, which is no list of [question, answer] pairs. Mend it, or"
            " rename the column to leave it out."
        )
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs if pair != ["", ""])
    return [{"role": role, "content": str(text)} for pair in turns for role, text in pair]


def _messages(cell: Any) -> list[Message] | str:
    """Give the messages in a list, or in a text that spells one out. Other text comes back as it is."""
    if isinstance(text := cell, str):
        if not _LIKE_MESSAGES.match(text):
            return text
        if not isinstance(cell := nested.parse(text), list):
            raise RecipeError("has a list of messages that is cut off or broken. Mend it, or save it as JSON Lines.")
        if _fields(_as_object(cell[0])).keys().isdisjoint(("content", "tool_calls")):  # JSON of another kind
            return text
    if not isinstance(cell, list):
        raise RecipeError(f"has a {type(cell).__name__} in place of a list of messages.")
    given = list(map(_as_object, cell))
    # Only a table's schema gives a question this key.
    if any(isinstance(one, dict) and one.get("role") == "user" and "tool_calls" in one for one in given):
        given = nested.without_nulls(given)
    return [_message(message, number) for number, message in enumerate(given, start=1)]


def _objects(cell: Any) -> Any:
    """Give the tools, or the options for the template, that are in a cell."""
    value = [] if cell == "null" else _unfolded(cell)
    if not all(isinstance(item, dict) for item in (value if isinstance(value, list) else [value])):
        raise RecipeError(f"has {str(cell)[:40]!r} in place of JSON objects.")
    return nested.without_nulls(value) if _is_filled(value) else value


def _as_object(value: Any) -> Any:
    """`datasets` keeps objects that differ in their keys as JSON's text."""
    return parsed if isinstance(value, str) and (parsed := nested.parse(value)) is not None else value


def _unfolded(value: Any) -> Any:
    if isinstance(value := _as_object(value), dict):
        return type(value)((key, item if key in _VALUES else _unfolded(item)) for key, item in value.items())
    return list(map(_unfolded, value)) if isinstance(value, list) else value


def _is_filled(value: Any) -> bool:
    """Tell whether it has a null that only a table's schema can have put there."""
    if isinstance(value, dict):
        return any(_is_filled(item) for key, item in value.items() if key not in _VALUES)
    return any(map(_is_filled, value)) if isinstance(value, list) else value is None


def _fields(given: Any) -> Message:
    fields = given.items() if isinstance(given, dict) else ()
    named = {str(key).strip().lower(): value for key, value in fields if value is not None}
    return {_KEYS.get(key, key): value for key, value in named.items()}


def _message(given: Any, number: int) -> Message:
    message = _fields(given)
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise RecipeError(f"has no `role` or no `content` in message {number}.")
    role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise RecipeError(f"has the role {role[:40]!r} in message {number}. Use system, user, assistant or tool.")
    if message.get("weight", 1) not in (0, 1):
        raise RecipeError(f"has the `weight` {message['weight']!r} in message {number}. Use 1 to learn it, or 0.")
    if role == "function_call":
        message["tool_calls"] = message.pop("content")
    if made := _as_object(message.pop("tool_calls", None)):
        message["tool_calls"] = [_call(call, number) for call in (made if isinstance(made, list) else [made])]
    return message | {"role": _ROLES[role], "content": _text(message.get("content", ""), role, number)}


def _call(given: Any, number: int) -> dict[str, Any]:
    call = found if isinstance(found := _as_object(given), dict) else {}
    if "function" not in call:  # ShareGPT's is the function alone
        call = {"type": "function", **({"id": call.pop("id")} if "id" in call else {}), "function": call}
    function = dict(found) if isinstance(found := _as_object(call["function"]), dict) else {}
    if not function.get("name"):
        raise RecipeError(f"has a tool call in message {number} that is no object with a `name` and `arguments`.")
    arguments = function.get("arguments")  # an empty `Struct` stays one: it may have held nulls
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else arguments or {}}}


def _text(content: Any, role: str, number: int) -> str:
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        content = "".join(str(part.get("text", "")) for part in parts)
    if isinstance(content, list | dict):
        if _ROLES[role] != "tool":
            raise RecipeError(f"has something other than text as the content of message {number}.")
        content = json.dumps(content, ensure_ascii=False, default=str)
    return str(content)
