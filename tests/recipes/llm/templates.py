"""Chat templates with the traits of today's models, and a tokenizer of bytes for them."""

from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<|turn|>", "<|end|>", "<|done|>", "<|call|>", "<|body|>", "<|close|>"]


def tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: at for at, token in enumerate(["<|eos|>", *alphabet, "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))  # two line ends merge
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>", chat_template=template)
    made.add_tokens(SPECIAL, special_tokens=True)
    made.add_tokens(["<think>", "</think>"])
    return made


@dataclass
class Traits:
    thinking: str = "none"  # or "always", "last turn", "opened by the prompt"
    header: bool = False  # an answer begins with its channel
    closing: str = "one"  # or "two", "by kind", "none"
    system_last: bool = False  # the system prompt moves to a question that is the last message
    always_prompts: bool = False

    @classmethod
    def drawn(cls, draw, number):
        thinking = ["none", "always", "last turn", "opened by the prompt"][number % 4]
        closing = ["one", "two", "by kind", "none"][(number + number // 4) % 4]
        is_plain = thinking != "opened by the prompt" and closing == "one"
        return cls(thinking, draw.random() < 0.5, closing, draw.random() < 0.5, is_plain and draw.random() < 0.7)

    @property
    def template(self):
        shown = {"always": "true", "last turn": "loop.last"}.get(self.thinking, "false")
        closing = {
            "one": "<|end|>{{ '\\n' }}",
            "two": "<|close|><|end|>{{ '\\n' }}",
            "by kind": "{{ '<|call|>' if m.tool_calls else '<|done|>' if loop.last else '<|end|>' }}",
            "none": "",
        }[self.closing]
        system = "{{ messages[0].content if loop.last and messages[0].role == 'system' }}" * self.system_last
        return (
            "{% if tools %}<|turn|>{{ tools | map(attribute='function.name') | join }}<|end|>{% endif %}"
            f"{{% for m in messages if not ({str(self.system_last).lower()} and m.role == 'system') %}}"
            "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
            "<|turn|>{{ m.role[0] + '\\n' }}"
            "{% if m.role != 'assistant' %}" + system + "{{ m.content }}<|end|>{{ '\\n' }}{% else %}"
            f"{{% if {shown} %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}"
            + "f<|body|>" * self.header
            + "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
            + closing
            + "{% endif %}{% endfor %}"
            f"{{% if add_generation_prompt or {str(self.always_prompts).lower()} %}}<|turn|>a{{{{ '\\n' }}}}"
            + "<think>" * (self.thinking == "opened by the prompt")
            + "{% endif %}"
        )

    def written(self, message):
        """What a model must write for this answer."""
        thinks = self.thinking in ("always", "last turn")
        calls = "".join(f'{{"x": {call["function"]["arguments"]["x"]}}}' for call in message.get("tool_calls", ()))
        ends = {"one": "<|end|>", "two": "<|close|><|end|>", "none": "<|eos|>"}
        return (
            f"<think>{message.get('reasoning_content', '')}</think>" * thinks
            + "</think>" * (self.thinking == "opened by the prompt")
            + "f<|body|>" * self.header
            + message["content"]
            + calls
            + ends.get(self.closing, "<|call|>" if calls else "<|done|>")
        )
