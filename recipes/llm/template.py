"""A tokenizer's chat template: the prompt that it gives for a turn, and the text that the model must write after it."""

import json
import re
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ..common.data import nested
from ..common.data.conversations import Message
from ..common.errors import RecipeError

Options = dict[str, Any]

MARKER = "Zq7xMarker"  # stands for a message's text, and passes through any filter
_END_OF_QUESTION = "Zq7xQuestion"
_QUESTION: Message = {"role": "user", "content": "Zq7xAsked"}
_THINKING = ("reasoning_content", "reasoning", "thinking")
_ANSWER: Message = {"role": "assistant", "content": MARKER}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]}
_PIECES = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)  # a tag or a word is never cut in two
_OPEN_TAG = re.compile(r"<([\w:]+)>(\s*)$")


class RefusedError(RecipeError):
    """The template raised an error, or has no place for a part of the conversation."""


class ChatTemplate:
    """Finds out what it needs by rendering, so it knows no model's format. `options` are those of every row."""

    def __init__(self, tokenizer: Any, options: Options) -> None:
        self._tokenizer, self._options = tokenizer, options

    def render(self, messages: list[Message], options: Options, *, to_be_answered: bool = False) -> str:
        """Give the conversation's text, with the generation prompt if it is to be answered."""
        return self._render([self._with_arguments(one) for one in messages], options, to_be_answered)

    def _render(self, messages: list[Message], options: Options, to_be_answered: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise RecipeError(
                "This tokenizer has no chat template. Use an instruction-tuned model, or name its tokenizer with"
                " `--data.tokenizer_name_or_path`."
            )
        fixed = {"add_generation_prompt": to_be_answered, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options | fixed))
        except (TemplateError, TypeError, AttributeError) as error:
            raise RefusedError(f"the chat template refuses it: {error}") from None

    def complete(self) -> None:
        """Give a template that has no generation prompt the header of an answer as one. The export then has it too."""
        source = self._tokenizer.chat_template
        if not isinstance(source, str) or "add_generation_prompt" in source:
            return
        with suppress(RefusedError):
            header = self.turn([*self._question, _ANSWER], self._options)[1].partition(MARKER)[0]
            if header := re.split("</?think>", header)[0].rstrip(" "):
                added = json.dumps(header, ensure_ascii=False)
                self._tokenizer.chat_template += f"{{% if add_generation_prompt %}}{{{{ {added} }}}}{{% endif %}}"

    def reads(self, option: str) -> bool:
        return option == "tools" or option in str(self._tokenizer.chat_template)

    def is_rendered(self, prompt: str) -> bool:
        """Tell whether a prompt spells out special tokens, as one does that the user has put into the template."""
        return self._without_special(prompt) != prompt

    def turn(self, messages: list[Message], options: Options) -> tuple[str, str, bool]:
        """Give the prompt for the last message, the text that follows it, and whether thinking had to be switched on.

        The turn is rendered as the last one, since many templates write a turn in another way once others follow.
        """
        prompt = self.render(messages[:-1], options, to_be_answered=True)
        whole = self._render_whole(messages, options)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :].removesuffix(self._next_prompt), False
        thinks = any(map(messages[-1].get, _THINKING)) or "</think>" in messages[-1]["content"]
        if thinks and "enable_thinking" not in options:
            thinking = options | {"enable_thinking": True}
            other = self.render(messages[:-1], thinking, to_be_answered=True)
            if other != prompt and (text := self._render_whole(messages, thinking)).startswith(other):
                return other, text[len(other) :].removesuffix(self._next_prompt), True
        # The prompt opens something that the finished turn lacks, or an earlier turn is written in another way.
        marked = [*messages[:-2], {**messages[-2], "content": messages[-2]["content"] + _END_OF_QUESTION}, messages[-1]]
        opening = self.render(marked[:-1], options, to_be_answered=True).rpartition(_END_OF_QUESTION)[2]
        written = self._render_whole(marked, options).rpartition(_END_OF_QUESTION)[2]
        asked, pieces = _PIECES.findall(opening), _PIECES.findall(written)
        shared = shared_start(asked, pieces)
        answer = "".join(pieces[shared:])
        if (tag := _OPEN_TAG.search("".join(asked[shared:]))) and f"</{tag[1]}>" not in answer:
            # An answer without thinking must still close it. This is how such models write an empty block.
            answer = f"{tag[2]}</{tag[1]}>{tag[2] * 2}{answer.lstrip(tag[2])}"
        return prompt, answer.removesuffix(self._next_prompt), False

    def _render_whole(self, messages: list[Message], options: Options) -> str:
        """Render, and keep the thinking that the last message spells out, which some templates cut from any turn."""
        text, content = self.render(messages, options), messages[-1]["content"]
        thoughts = content.rpartition("</think>")[0].rpartition("<think>")[2]
        if not thoughts.strip() or "".join(f"{thoughts}</think>".split()) in "".join(text.split()):
            return text
        return self.render([*messages[:-1], {**messages[-1], "content": MARKER}], options).replace(MARKER, content)

    def _with_arguments(self, message: Message) -> Message:
        """Give a call's arguments as an object or as JSON's text, whichever the template takes."""

        def converted(function: dict[str, Any]) -> dict[str, Any]:
            arguments = function["arguments"]
            if isinstance(arguments, str) and str not in self._argument_types:
                arguments = parsed if (parsed := nested.parse(arguments)) is not None else arguments
            elif isinstance(arguments, dict) and self._argument_types == {str}:
                arguments = json.dumps(arguments, ensure_ascii=False)
            return function | {"arguments": arguments}

        calls = [call | {"function": converted(call["function"])} for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    @cached_property
    def _question(self) -> list[Message]:
        """The shortest conversation that the template takes."""
        with suppress(RefusedError):
            self._render([_QUESTION], self._options, True)
            return [_QUESTION]
        return [{"role": "system", "content": "Answer."}, _QUESTION]

    @cached_property
    def _argument_types(self) -> set[type]:
        text = json.dumps({"x": MARKER})
        as_object, as_text = self._call_with({"x": MARKER}), self._call_with(text)
        takes_text = text in as_text and (text in as_object or MARKER not in as_object or "{'x'" in as_object)
        return {kind for kind, is_taken in ((dict, MARKER in as_object), (str, takes_text)) if is_taken}

    def _call_with(self, arguments: Any) -> str:
        call = {"type": "function", "id": "123456789", "function": {"name": "f", "arguments": arguments}}
        with suppress(RefusedError):
            return self._render(
                [*self._question, _ANSWER | {"content": "", "tool_calls": [call]}], self._options | _TOOLS
            )
        return ""

    @cached_property
    def _next_prompt(self) -> str:
        """The generation prompt, if the template puts it after a finished answer too."""
        asked = self._render(self._question, self._options, True).rpartition(_QUESTION["content"])[2]
        closing = self._render([*self._question, _ANSWER], self._options).rpartition(MARKER)[2]
        parts = self._split(closing)
        return "".join(parts[2:]) if closing == asked and "".join(parts[2::2]).strip() else ""

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The last tag that the model writes before an answer's content, and the text that it writes after it."""
        before, _, after = self.turn([*self._question, _ANSWER], self._options)[1].rpartition(MARKER)
        tags = re.findall(r"<[^<>\s]*>", before) or [before.strip()]
        return tags[-1], after

    @property
    def is_framed(self) -> bool:
        """Whether the model writes more than an answer's content and an end token, such as its thinking."""
        opening, closing = self._frame
        return bool(opening or self._without_special(self._open_end(closing)).strip())

    def content(self, tokens: list[int]) -> str:
        """Give the content in the tokens of an answer, which lack the end token."""
        (opening, closing), text = self._frame, self._tokenizer.decode(tokens)
        text = text.rpartition(opening)[2] if opening else text
        return self._without_special(text.rstrip().removesuffix(self._open_end(closing).rstrip())).strip()

    def _open_end(self, closing: str) -> str:
        return "".join(self._split(closing)[:-2]) if self.last_token(closing) is not None else closing

    def _without_special(self, text: str) -> str:
        return "".join(part for part in self._split(text) if part not in self._special)

    @cached_property
    def _special(self) -> set[str]:
        return {added.content for added in self._tokenizer.added_tokens_decoder.values() if added.special}

    @cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end an answer or a tool call. Where the template has none, the tokenizer's own ends it."""
        closings = [self._frame[1]]
        if self.last_token(closings[0]) is not None:
            arguments = {"x": MARKER} if dict in self._argument_types else json.dumps({"x": MARKER})
            closings.append(self._call_with(arguments).removesuffix(self._next_prompt))
        ends = [*map(self.last_token, closings), self._tokenizer.eos_token_id]
        return list(dict.fromkeys(end for end in ends if end is not None))

    def last_token(self, text: str) -> int | None:
        """Give the added token that the text ends with, apart from whitespace."""
        parts = self._split(text)
        return self._added[parts[-2]] if len(parts) > 1 and not parts[-1].strip() else None

    def _split(self, text: str) -> list[str]:
        """Split into ordinary text and added tokens, by turns."""
        return self._added_pattern.split(text)

    @cached_property
    def _added(self) -> dict[str, int]:
        return {text: token for text, token in self._tokenizer.get_added_vocab().items() if text.strip()}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True))) or '(?!)'})")


def shared_start(first: Any, second: Any) -> int:
    """Count the items with which two sequences begin alike."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
