"""Makes sure that the chat template writes each field of the data somewhere."""

from collections import Counter
from typing import Any

from ..common.data.columns import note_unread
from ..common.data.conversations import Message
from .template import MARKER, ChatTemplate, Options, RefusedError

_OTHER_TEMPLATE = "Name a tokenizer whose template has one with `--data.tokenizer_name_or_path`"


class FieldCheck:
    """Changes each kind of field where it first comes, and sees whether the text changes with it.

    A message, a tool call or tools that would be lost are refused. Any other field is named in `notes`.
    """

    def __init__(self, template: ChatTemplate, notes: Counter[str]) -> None:
        self._template, self._notes = template, notes
        self._seen: set[tuple[Any, ...]] = set()

    def of_prompt(self, messages: list[Message], options: Options) -> None:
        """Check the tools, and the messages since the last answer. Templates may well shorten earlier answers."""
        if options.get("tools") and self._is_new("tools"):
            without = {name: value for name, value in options.items() if name != "tools"}
            if self._are_alike(messages, options, messages, without, to_be_answered=True):
                raise RefusedError(
                    f"the chat template has no place for tools. {_OTHER_TEMPLATE}, or pass `--data.tools_column null`"
                )
        for name in (name for name in options if self._is_new("option", name) and not self._template.reads(name)):
            note_unread(self._notes, f"the option {name[:40]!r} (the chat template has none of that name)")
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                self._check(messages, at, options)
            elif message.get("tool_calls") and at:
                self._check(messages[: at + 1], at, options)

    def of_answer(self, messages: list[Message], options: Options) -> None:
        """Check the last message."""
        self._check(messages, len(messages) - 1, options)

    def _check(self, messages: list[Message], at: int, options: Options) -> None:
        message = messages[at]
        role, calls = message["role"], "tool_calls" in message
        unwritten = ("role", "weight", *("name", "tool_call_id") * (role == "tool"))  # a reply follows its call
        for field in (name for name, value in message.items() if value not in ("", [], {}) and name not in unwritten):
            if not self._is_new(role, field, calls):
                continue
            changed = {name: value for name, value in message.items() if name != field}
            changed.setdefault("content", MARKER)
            others = [*messages[:at], changed, *messages[at + 1 :]]
            if not self._are_alike(messages, options, others, options, to_be_answered=role != "assistant"):
                continue
            if field == "tool_calls" or (field == "content" and not calls):
                what = "tool calls" if calls else f"the text of a {role} message"
                raise RefusedError(f"the chat template has no place for {what}. {_OTHER_TEMPLATE}")
            where = "messages that call a tool" if calls else f"{role} messages"
            note_unread(self._notes, f"the {field[:40]!r} of {where} (the chat template leaves it out)")

    def _is_new(self, *kind: Any) -> bool:
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new

    def _are_alike(
        self, messages: list[Message], options: Options, others: list[Message], other_options: Options, **how: bool
    ) -> bool:
        text = self._template.render(messages, options, **how)
        try:
            return text == self._template.render(others, other_options, **how)
        except RefusedError:  # it needs the field
            return False
