"""The ways in which files lay out documents, conversations and prompts, and the conversation that a row stands for."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from ..common.data.columns import Columns
from ..common.data.conversations import PARTS, Message
from ..common.data.formats import FileOptions
from ..common.data.records import Record
from ..common.errors import RecipeError

_OPTIONAL = ("input", "history", "system_column", "tools_column", "chat_template_kwargs")
_PREFERENCES = {"chosen", "rejected"}


@dataclass(frozen=True)
class Names:
    """The names of columns, as `LLMDataModule`'s options give them."""

    text: str | None
    prompt: str
    completion: str
    messages: str | None
    system: str | None
    tools: str | None

    def candidates(self, to_predict: bool) -> list[str]:
        """List the columns that decide the layout. Plain text stands for the first."""
        layouts = self._layouts(to_predict)
        plain = self.prompt if to_predict else self.text
        names = [plain, *(name for layout in layouts for name in layout.values()), *_PREFERENCES]
        return list(dict.fromkeys(filter(None, names)))

    def choose(self, present: Collection[str], to_predict: bool) -> Columns:
        """Give the columns to read. If none fits, they are those that the user is told to supply."""
        layouts = self._layouts(to_predict)
        fitting = [layout for layout in layouts if set(layout.values()) <= set(present)]
        layout = next(iter(fitting), None)
        is_own_choice = len(layouts) == 1 or set((layout or {}).values()) & {"text", "messages"}
        if not (to_predict or is_own_choice) and set(present) >= _PREFERENCES:
            raise RecipeError(
                "The data has `chosen` and `rejected` answers, but preference tuning is not offered. To learn the"
                " chosen ones alone, pass `--data.completion_column chosen`, or `--data.messages_column chosen` if"
                " they are whole conversations."
            )
        layout = layout or ({"prompt_column": self.prompt} if to_predict and not self.messages else layouts[0])
        if other := next((one for one in fitting if set(one.values()).isdisjoint(layout.values())), None):
            _warn_of_choice(layout, other)
        if "text_column" in layout:
            return layout
        is_alpaca = layout.get("prompt_column") == "instruction"
        further = {
            "input": "input" if is_alpaca else None,
            "system_column": self.system,
            "tools_column": self.tools,
            "chat_template_kwargs": "chat_template_kwargs",
            "history": "history" if is_alpaca else None,
        }
        return {**layout, **{option: name for option, name in further.items() if name and name not in layout.values()}}

    def _layouts(self, to_predict: bool) -> list[Columns]:
        """List them by precedence. A column that the user has named rules out the layouts without it."""
        pair = {"prompt_column": self.prompt, "completion_column": self.completion}
        alpaca = {"prompt_column": "instruction", "completion_column": "output"}
        chats: list[Columns] = [{"messages_column": name} for name in ("messages", "conversations")]
        if self.messages:
            return [{"messages_column": self.messages}]
        if to_predict:
            others = [*chats, alpaca, {"prompt_column": "instruction"}] if self.prompt == "prompt" else []
            return [pair, {"prompt_column": self.prompt}, *others]
        documents = [{"text_column": self.text}] if self.text else []
        if documents and self.text != "text":
            return [*documents]
        return [pair] if self.completion != "completion" else [*documents, *chats, pair, alpaca]


def _warn_of_choice(taken: Columns, other: Columns) -> None:
    """Warn if documents or prompts are taken from data that also holds conversations."""
    if "messages_column" in taken:
        return
    own, others = (" and ".join(f"`{name}`" for name in layout.values()) for layout in (taken, other))
    how, options = "", " ".join(f"--data.{option} {name}" for option, name in other.items())
    if "text_column" in taken:
        how = " as documents, all of whose tokens are learnt, without the chat template"
        options = "--data.text_column null"
    rank_zero_warn(f"The data's {own} is read{how}. To read the conversations in {others} instead, pass `{options}`.")


def file_options(columns: Columns, options: FileOptions, to_predict: bool) -> FileOptions:
    """Tell the readers what each of these columns holds."""

    def names(*kinds: str) -> tuple[str, ...]:
        return tuple(columns[kind] for kind in kinds if kind in columns)

    return replace(
        options,
        conversations="text_column" not in columns,
        optional=names(*_OPTIONAL),
        may_be_empty=names("completion_column") if to_predict else (),
    )


@dataclass(frozen=True)
class Conversation:
    """What a row stands for.

    Attributes:
        messages: All its turns.
        first_learnt: The turns before this one are the row's prompt, and only context.
        options: For the chat template, with the tools.
        given: What `predict` repeats of the row.
        is_text: Whether the row is a prompt and perhaps a completion, both as text, and nothing else.
    """

    messages: list[Message]
    first_learnt: int
    options: dict[str, Any]
    given: dict[str, Any]
    is_text: bool


def conversation(columns: Columns, record: Record, system_prompt: str | None, options: dict[str, Any]) -> Conversation:
    """Put a row's cells together. `system_prompt` and `options` count where the row has none of its own."""
    cells = {kind: cell for kind, cell in zip(columns, record, strict=False) if cell.strip()}
    row = {kind: json.loads(cell) if kind in PARTS else cell for kind, cell in cells.items()}
    if isinstance(messages := row.get("messages_column"), str):
        raise RecipeError(f"{messages[:60]!r} is no list of messages with a `role` and a `content`.")
    prompt, answer = row.get("prompt_column"), row.get("completion_column")
    if "input" in row:
        if not isinstance(prompt, str):
            raise RecipeError(f"The input {row['input'][:60]!r} needs an instruction that is text, not messages.")
        prompt = f"{prompt}\n\n{row['input']}"
    context, learnt = _as_messages(prompt, "user"), messages or _as_messages(answer, "assistant")
    start = int(bool(learnt) and learnt[0]["role"] == "system" and context[:1] != learnt[:1])
    if context and learnt[start:][: len(context)] == context:  # the completion repeats its prompt
        context, learnt = learnt[: start + len(context)], learnt[start + len(context) :]
    if history := row.get("history"):  # LLaMA-Factory, which defines it, learns its answers too
        start = int(context[0]["role"] == "system")
        context, learnt = context[:start], [*history, *context[start:], *learnt]
    turns = _with_system([*context, *learnt], row.get("system_column"), system_prompt)
    own = row.get("chat_template_kwargs") or {}
    if not isinstance(own, dict):
        raise RecipeError(f"`chat_template_kwargs` is an object, such as {{}}, but a row has {str(own)[:60]}.")
    if tools := row.get("tools_column"):
        own["tools"] = tools if isinstance(tools, list) else [tools]
    is_bare = turns[0]["role"] == "user" and not (own or history)
    is_text = isinstance(prompt, str) and not isinstance(answer, list) and is_bare
    given = {"messages": messages} if messages else {"prompt": prompt}
    return Conversation(turns, max(len(turns) - len(learnt), 1), options | own, given, is_text)


def with_blank_line(alpaca: Conversation) -> Conversation:
    """Set an instruction apart from its output, for a tokenizer that has no template to do so."""
    first, *rest = alpaca.messages
    return replace(alpaca, messages=[{**first, "content": f"{first['content']}\n\n"}, *rest])


def _as_messages(cell: Any, role: str) -> list[Message]:
    return [{"role": role, "content": cell}] if cell and isinstance(cell, str) else list(cell or [])


def _with_system(turns: list[Message], own: str | None, default: str | None) -> list[Message]:
    if turns[0]["role"] not in ("system", "developer"):
        text = default if own is None else own
        return turns if text is None else [{"role": "system", "content": text}, *turns]
    if own is None or own.strip() in turns[0]["content"]:
        return turns
    return [{**turns[0], "content": f"{own}\n\n{turns[0]['content']}"}, *turns[1:]]
