"""The labels are what the model must write after the template's own generation prompt."""

import json
import random
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import LLMDataModule, LLMModule
from lightning_hpu_recipes.llm.chat import ChatEncoder
from lightning_hpu_recipes.llm.layouts import Conversation
from lightning_hpu_recipes.llm.template import ChatTemplate
from tests.models import trainer
from tests.recipes.llm import templates, tiny
from tests.recipes.llm.templates import Traits
from tests.recipes.llm.test_chat import turns, write
from tests.recipes.tiny import metrics, predictions

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def conversation(draw):
    def words():
        return "".join(draw.choices("bcdefg", k=3))

    call = {"type": "function", "function": {"name": "f", "arguments": {"x": draw.randrange(10)}}}
    return [
        {"role": "system", "content": words()},
        {"role": "user", "content": words()},
        {"role": "assistant", "content": draw.choice(["", "\n"]) + words(), "reasoning_content": words()},
        {"role": "user", "content": words()},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": words()},
        {"role": "assistant", "content": words(), "reasoning_content": words()},
    ]


def learnt(tokenizer, messages, notes=None, **options):
    """Give each run of labels, as the tokens before it and its text."""
    encoder = ChatEncoder(tokenizer, ChatTemplate(tokenizer, {}), Counter() if notes is None else notes)
    runs = []
    for inputs, labels, _ in encoder.pieces([Conversation(messages, 1, options, {}, False)], 1000):
        for at, (_, label) in enumerate(zip(inputs, labels, strict=True)):
            if label >= 0 and (not at or labels[at - 1] < 0):
                runs.append((inputs[: at + 1], []))
            if label >= 0:
                assert runs[-1][0] + runs[-1][1] == inputs[: at + 1]
                runs[-1][1].append(label)
    return [(prompt, tokenizer.decode(answer)) for prompt, answer in runs]


@pytest.mark.parametrize("seed", range(48))
def test_each_answer_is_learnt_after_the_prompt_that_transformers_gives(seed):
    draw = random.Random(seed)
    traits, messages = Traits.drawn(draw, seed), conversation(draw)
    tokenizer = templates.tokenizer(traits.template)
    prompts = [tokenizer.apply_chat_template(messages[:at], TOOLS, add_generation_prompt=True) for at in (2, 4, 6)]
    expected = [(one.input_ids, traits.written(answer)) for one, answer in zip(prompts, messages[2::2], strict=True)]
    assert learnt(tokenizer, messages, tools=TOOLS) == expected


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 16))])
def test_a_base_model_that_has_memorised_a_conversation_gives_it_back_and_stops(seed):
    draw = random.Random(seed)
    traits, messages = Traits.drawn(draw, seed), conversation(draw)
    (tokenizer := templates.tokenizer(traits.template)).save_pretrained("other")
    ordinary = tokenizer.convert_tokens_to_ids(messages[-1]["content"][0])  # the end token of its own tokenizer
    tiny.model(vocab_size=len(tokenizer), eos_token_id=ordinary, initializer_range=0.1).save_pretrained("tiny")
    write("chat.jsonl", [{"messages": messages, "tools": TOOLS}])
    data = "--data.train_file=chat.jsonl", "--data.hold_out=0", "--data.tokenizer_name_or_path=other"
    quiet = "--trainer.enable_progress_bar=false", "--trainer.enable_checkpointing=false"
    tiny.run("fit", *data, *quiet, "--data.batch_size=3", "--trainer.max_steps=70", "--model.learning_rate=1e-2")

    write("ask.jsonl", [{"messages": messages[: at + 1], "tools": TOOLS} for at in (2, 4, 6)])
    words = "--model.model_name_or_path=out/model", "--data.predict_file=ask.jsonl", "--model.max_new_tokens=30"
    tiny.run("predict", *words, folder="answers")
    exported = AutoModelForCausalLM.from_pretrained("out/model")
    for at, row in zip((2, 4, 6), predictions("answers"), strict=True):
        expected = tokenizer.encode(traits.written(messages[at]))
        prompt = tokenizer.apply_chat_template(messages[:at], TOOLS, add_generation_prompt=True).input_ids
        assert tiny.generate(exported, prompt, 30) == expected
        assert row["prediction"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert row["new_tokens"] == len(expected)
    assert metrics("answers")["exact_match"] == 1


@pytest.mark.parametrize("tied", [True, False])
def test_lora_teaches_a_base_model_an_end_token_that_it_has_never_used(tied):
    (tokenizer := templates.tokenizer(Traits().template)).save_pretrained("tiny")
    base = tiny.model(vocab_size=len(tokenizer), eos_token_id=0, initializer_range=0.1, tie_word_embeddings=tied)
    base.lm_head.weight.data[tokenizer.convert_tokens_to_ids(templates.SPECIAL)] = base.lm_head.weight.data.mean(0)
    base.save_pretrained("tiny")
    write("chat.jsonl", [{"messages": turns("q", "abc")}])
    words = "--data.train_file=chat.jsonl", "--data.hold_out=0", "--data.max_length=16", "--model.lora_rank=2"
    words += "--model.learning_rate=1e-2", "--trainer.enable_progress_bar=false"
    tiny.run("fit", *words, "--trainer.max_steps=1")
    tiny.run("fit", "--resume", "--trainer.max_steps=60")
    prompt = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True).input_ids
    for export in ("out/model", "out/model/adapter"):
        model = AutoModelForCausalLM.from_pretrained("out/model" if export == "out/model" else "tiny")
        model = model if export == "out/model" else PeftModel.from_pretrained(model, export)
        settings = GenerationConfig.from_pretrained(export)
        assert tokenizer.decode(tiny.generate(model, prompt, 9, eos_token_id=settings.eos_token_id)) == "abc<|end|>"

    tiny.run("fit", *words, "--trainer.max_steps=1", "--model.lora_embeddings=false", folder="earlier")
    checkpoint = torch.load(path := "earlier/checkpoints/last.ckpt")
    del checkpoint["hyper_parameters"]["lora_embeddings"]
    torch.save(checkpoint, path)
    data = LLMDataModule(train_file="chat.jsonl", hold_out=0, max_length=16)
    (run := trainer("cpu", max_steps=2, max_epochs=2)).fit(
        LLMModule("tiny", lora_rank=2, learning_rate=1e-2), data, ckpt_path=path
    )
    assert run.global_step == 2


def test_a_real_tokenizer_gives_one_sequence_for_a_whole_conversation():
    tokenizer, messages = AutoTokenizer.from_pretrained(tiny.SMOL), turns("Hi", "Hi", "a", " b\n")
    (piece,) = ChatEncoder(tokenizer, ChatTemplate(tokenizer, {}), Counter()).pieces(
        [Conversation(turns("Hi", "Hi", "a", "b c"), 1, {}, {}, False)], 100
    )
    assert piece.input_ids == tokenizer.apply_chat_template(turns("Hi", "Hi", "a", "b c")).input_ids[:-2]
    assert [text for _, text in learnt(tokenizer, messages)] == ["Hi<|im_end|>", " b\n<|im_end|>"]


def test_thinking_is_learnt_where_the_template_would_cut_it_or_switch_it_off():
    loop = "{%% for m in messages %%}<|turn|>%s<|end|>{%% endfor %%}"
    loop += "{%% if add_generation_prompt %%}<|turn|>%s{%% endif %%}"
    messages = turns("q", "<think>r</think>a")
    tokenizer = templates.tokenizer(loop % ("{{ m.content.split('</think>')[-1] }}", "<think>"))
    assert learnt(tokenizer, messages) == [(tokenizer.encode("<|turn|>q<|end|><|turn|><think>"), "r</think>a<|end|>")]
    tokenizer, notes = (
        templates.tokenizer(loop % ("{{ m.content }}", "<think>{{ '</think>' if not enable_thinking }}")),
        Counter(),
    )
    assert [text for _, text in learnt(tokenizer, messages, notes)] == ["r</think>a<|end|>"]
    assert any("enable_thinking" in note for note in +notes)


@pytest.mark.parametrize("tag", ["think", "thought"])
def test_a_plain_answer_first_closes_the_thinking_that_the_prompt_opens(tag):
    tokenizer = templates.tokenizer(
        "{% for m in messages %}<|turn|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|><{tag}>{{{{ '\\n' }}}}{{% endif %}}"
    )
    prompt = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True).input_ids
    empty = f"\n</{tag}>\n\na"
    for answer in ("a", f"<{tag}>\n{empty}"):
        assert learnt(tokenizer, turns("q", answer)) == [(prompt, f"{empty}<|end|>")]
    assert ChatTemplate(tokenizer, {}).content(tokenizer.encode(empty)) == "a"


def test_an_answer_matches_a_reference_whatever_thinking_that_spells_out():
    template = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
    tokenizer = templates.tokenizer(template + "{% if add_generation_prompt %}<|turn|><think>{% endif %}")
    tokenizer.save_pretrained("tiny")
    (model := tiny.model(vocab_size=len(tokenizer)).eval()).save_pretrained("tiny")
    prompt = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True).input_ids
    answer = tokenizer.decode(tiny.generate(model, prompt, 3), skip_special_tokens=True)
    write("ask.jsonl", [{"messages": turns("q", f"<think>r</think>{text}")} for text in (answer, f"{answer}x")])
    tiny.run("predict", "--data.predict_file=ask.jsonl", "--model.max_new_tokens=3")
    assert metrics("out")["exact_match"] == 0.5


def test_predict_prompts_a_tuned_model_as_fit_did():
    template = (
        "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|><think>{{ '</think>' if not enable_thinking }}{% endif %}"
    )
    (tokenizer := templates.tokenizer(template)).save_pretrained("tiny")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained("tiny")
    write("chat.jsonl", [{"prompt": "q", "completion": "<think>r</think>a"}])
    tiny.run("fit", "--data.train_file=chat.jsonl", "--data.hold_out=0", "--trainer.max_steps=1")

    def prompt(*words):
        words += "--data.prompt=q", "--model.max_new_tokens=1", "--overwrite"
        return tokenizer.decode(
            tiny.run("predict", *words, folder="answers").datamodule.samples("predict")[0]["input_ids"]
        )

    exported = "--model.model_name_or_path=out/model"
    assert prompt(exported) == prompt("--ckpt_path=out/checkpoints/last.ckpt") == "<|turn|>q<|end|><|turn|><think>"
    assert prompt() == prompt(exported, "--data.chat_template=false") == "q"
    with pytest.warns(match="has another vocabulary"):
        prompt(f"--data.tokenizer_name_or_path={tiny.SMOL}", "--model.vocab_size=50000")


def test_a_template_without_a_generation_prompt_gets_the_answers_header_as_one():
    tokenizer = templates.tokenizer("{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}")
    ChatTemplate(tokenizer, {}).complete()
    prompt = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True).input_ids
    assert tokenizer.decode(prompt) == "<|turn|>user: q<|end|><|turn|>assistant:"
    assert learnt(tokenizer, turns("q", "a")) == [(prompt, " a<|end|>")]


def test_a_turn_of_weight_0_is_only_context():
    tokenizer, messages = templates.tokenizer(Traits().template), turns("q", "wrong", "again", "right")
    messages[1]["weight"] = 0
    ((prompt, answer),) = learnt(tokenizer, messages)
    assert ("wrong" in tokenizer.decode(prompt), answer) == (True, "right<|end|>")


@pytest.mark.parametrize(("written", "given"), [("| tojson", '{"x": 1}'), ("+ ''", {"x": 1}), ("", '{"x": 1}')])
def test_a_calls_arguments_come_as_the_template_takes_them(written, given):
    tokenizer = templates.tokenizer(Traits().template.replace("| tojson", written))
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": given}}]}
    assert learnt(tokenizer, [*turns("q"), call])[0][1] == '{"x": 1}<|end|>'


def test_what_the_template_has_no_place_for_is_refused_or_named():
    template = "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
    tokenizer, messages, notes = templates.tokenizer(template), conversation(random.Random(0)), Counter()
    for some, options, what in (
        (messages[:3], {}, "system"),
        (messages[1:], {}, "tool calls"),
        (messages[1:3], {"tools": TOOLS}, "tools"),
    ):
        with pytest.raises(RecipeError, match=f"Conversation 1, .* no place for .*{what}"):
            learnt(tokenizer, some, **options)
    learnt(tokenizer, messages[1:3], notes)
    assert any("'reasoning_content' of assistant messages" in note for note in notes)


def test_conversations_are_held_out_whole():
    (tokenizer := templates.tokenizer(Traits("last turn").template)).save_pretrained("tiny")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained("tiny")
    write("chat.jsonl", [{"messages": conversation(random.Random(seed))} for seed in range(8)])
    data = tiny.run("test", "--data.train_file=chat.jsonl", "--data.hold_out=0.25").datamodule
    records = [Counter(chain(*data.samples(split)["records"])) for split in ("train", "validation")]
    assert records[1] == {3: 3, 7: 3}
    assert set(records[0]) == set(range(8)) - {3, 7}
    assert [json.loads(line)["row"] for line in Path("out/losses.jsonl").read_text().splitlines()] == [4, 8]
