"""Every field of a row reaches the chat template, however the file was saved."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path

import datasets
import pandas as pd
import pytest

from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import LLMDataModule
from tests.recipes.llm import templates
from tests.recipes.llm.test_chat import turns, write

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
TYPES = {int: "integer", float: "number", list: "array"}


def row(question, name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    types = {key: {"type": TYPES.get(type(value), "string")} for key, value in arguments.items()}
    schema = {"properties": types, "required": list(arguments)}
    reply = {"role": "tool", "content": "done"}
    messages = [
        *turns(question),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        reply,
        *turns("", "ok")[1:],
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}]}


ROWS = [row('It\'s\n"high", {x} [y]?', "tide", port="Hull", days=[1, 2]), row("Wake me", "alarm", hour=6, share=0.5)]


@pytest.fixture(autouse=True)
def tokenizer():
    (made := templates.tokenizer(TEMPLATE)).save_pretrained("tiny")
    return made


def texts(name, split="train", notes=None, **options):
    """Give the text of each conversation as it is trained on, or of each prompt."""
    given = {"dataset_name" if Path(name).is_dir() else f"{split}_file": name}
    data = LLMDataModule(**{"tokenizer_name_or_path": "tiny", **given, **options})
    samples = data.encode(data.source(split).read(Counter() if notes is None else notes), split, Counter())
    return [data.tokenizer.decode([*one["input_ids"], *one.get("labels", [])[-1:]]) for one in samples]


def test_tool_calls_are_the_same_from_every_format(tokenizer):
    write("rows.jsonl", ROWS)
    names, loaded = ["rows.jsonl"], datasets.load_dataset("json", data_files="rows.jsonl", split="train")
    for kind, table in (("made", datasets.Dataset.from_list(ROWS)), ("loaded", loaded)):
        table.to_parquet(f"{kind}.parquet"), table.to_csv(f"{kind}.csv")
        write(f"{kind}.jsonl", table.to_list())  # with some versions of pandas, `to_json` itself writes 6.0 for 6
        table.to_parquet(f"{kind}/train.parquet")
        names += f"{kind}.parquet", f"{kind}.csv", f"{kind}.jsonl", kind
    pd.DataFrame(ROWS).to_csv("pandas.csv")
    pd.DataFrame(ROWS).apply(lambda column: column.map(json.dumps)).to_csv("json.csv")
    expected = [tokenizer.apply_chat_template(one["messages"], one["tools"], tokenize=False) for one in ROWS]
    for name in (*names, "pandas.csv", "json.csv"):
        assert texts(name) == expected, name
    assert texts("made.csv", "predict") == [text.removesuffix("ok<|end|>") for text in expected]


def saved(rows):
    """Save the rows in every way, and give the names."""
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("a.parquet"), table.to_parquet("hub/train.parquet"), table.to_csv("a.csv")
    pd.read_parquet("a.parquet").to_csv("pandas.csv")
    return write("a.jsonl", rows), "a.parquet", "hub", "a.csv", "pandas.csv"


def typed(name, types, **arguments):
    given = row("q", name, **arguments)
    given["tools"][0]["function"]["parameters"]["properties"] = types
    return given


def test_a_tool_restores_the_integers_and_the_order_that_a_schema_has_changed(tokenizer):
    whole, real = {"type": "integer", "default": 1}, {"type": "number", "default": 0.5}
    rows = [
        typed("f", {"a": whole, "b": {"type": "array", "items": whole}}, a=2, b=[3]),
        typed("g", {"a": real, "b": {"type": "array", "items": real}}, a=2.5, b=[0.5]),
    ]
    turned = typed(
        "h", {"b": {"type": "array", "items": real}, "a": {"anyOf": [whole, {"type": "null"}]}}, b=[0.5], a=4
    )
    as_text = [one | {"tools": json.dumps(one["tools"])} for one in (*rows, turned)]
    for given, meant in ((rows, rows), (as_text, [*rows, turned])):
        expected = [tokenizer.apply_chat_template(one["messages"], one["tools"], tokenize=False) for one in meant]
        for name in saved(given):
            assert texts(name, notes=(notes := Counter())) == expected, name
            assert sum(notes[note] for note in notes if "one schema" in note) == len(given) * (name != "a.jsonl"), name


def test_calls_that_no_tool_restores_are_counted_and_json_lines_stay_as_written(tokenizer):
    rows = [typed("f", {"a": {"type": "number"}}, a=number) for number in (2, 2.5)]
    for name in saved(rows):
        texts(name, notes=(notes := Counter()))
        assert sum(notes[note] for note in notes if "one schema" in note) == (name != "a.jsonl"), name
    odd = typed("f", {"b": {"type": "integer"}, "a": {"type": "integer"}}, a=2.0, b=1)
    expected = tokenizer.apply_chat_template(odd["messages"], odd["tools"], tokenize=False)
    for name in (write("a.jsonl", [odd]), *saved([{key: json.dumps(cell) for key, cell in odd.items()}])):
        assert texts(name) == [expected], name


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("instruction", "output")])
def test_text_that_looks_like_messages_stays_text(columns, tokenizer):
    chat = json.dumps(turns("Hi", "Hello"))
    pairs = [("Write a chat.", chat), ("Answer.", json.dumps(turns("", "a")[1:])), (chat, "Fine."), (chat[:-5], chat)]
    expected = [tokenizer.apply_chat_template(turns(*pair), tokenize=False) for pair in pairs]
    rows = [dict(zip(columns, pair, strict=True)) for pair in pairs]
    for name in saved(rows)[:3]:
        assert texts(name) == expected, name
    pd.DataFrame(rows[:1]).to_csv("a.csv")
    assert texts("a.csv") == expected[:1]


def test_a_crlf_is_data_unless_the_lines_of_a_table_end_in_it(tokenizer):
    messages = turns("q", "GET /\r\nHost: a")
    expected = tokenizer.apply_chat_template(messages, tokenize=False)
    pair = {"prompt": "q", "completion": messages[1]["content"]}
    for name in saved([{"messages": messages}]):
        assert texts(name) == [expected], name
    for name in saved([pair]):
        assert texts(name) == [expected], name
    datasets.Dataset.from_list([pair]).to_csv("tables/train.csv", lineterminator="\r\n")
    assert texts("tables/train.csv") == texts("tables") == [expected.replace("\r", "")]


@pytest.mark.parametrize("answers", [["007", "1.50", "None"], ["2021-05-03", "2021-05-04"]])
def test_a_local_data_set_has_the_text_of_its_files(answers, tokenizer):
    rows = [{"prompt": "q", "completion": answer} for answer in answers]
    Path("tables").mkdir(), Path("lines").mkdir()
    pd.DataFrame(rows).to_csv("tables/train.csv", index=False), write("lines/train.jsonl", rows)
    expected = [tokenizer.apply_chat_template(turns("q", answer), tokenize=False) for answer in answers]
    assert texts("tables") == texts("lines") == expected


def test_alpacas_history_comes_before_the_instruction_and_is_learnt(tokenizer):
    histories = [["q1", "a1"], ["q2", "a2"]], [], [["q3", "a3"]]
    rows = [{"instruction": "q", "output": "a", "system": "s", "history": history} for history in histories]
    chats = [[{"role": "system", "content": "s"}, *turns(*chain(*history), "q", "a")] for history in histories]
    expected = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    for name in saved(rows):
        assert texts(name) == expected, name
    assert texts("a.jsonl", "predict") == [text.removesuffix("a<|end|>") for text in expected]
    data = LLMDataModule(train_file="a.jsonl", tokenizer_name_or_path="tiny", hold_out=0, max_samples=1)
    learnt = [label for label in data.samples("train")[0]["labels"] if label >= 0]
    assert tokenizer.decode(learnt) == "a1<|end|>a2<|end|>a<|end|>"


@pytest.mark.parametrize("chat", [{"messages": turns("q", "a")}, {"prompt": "q", "completion": "a"}])
def test_text_beside_a_conversation_is_read_with_a_warning_whose_remedy_works(chat, tokenizer):
    name = write("a.jsonl", [{"text": "t", **chat}])
    with pytest.warns(UserWarning, match="`text` is read as documents.*`--data.text_column null`"):
        assert LLMDataModule(train_file=name).columns("train") == {"text_column": "text"}
    assert texts(name, text_column=None) == [tokenizer.apply_chat_template(turns("q", "a"), tokenize=False)]


def test_data_with_no_known_column_is_told_which_it_has():
    with pytest.raises(RecipeError, match=r"line 2 has no column 'text', only .*'messages'"):
        texts(write("mixed.jsonl", [{"text": "t"}, {"messages": turns("q", "a")}]))
    for name in saved([{"body": "b"}]):
        with pytest.raises(RecipeError, match=r"no column 'text', only .*'body'"):
            texts(name)


def test_a_null_that_json_lines_spell_out_stays(tokenizer):
    given = row("q", "f", port=None)
    given["tools"][0]["function"]["parameters"]["properties"]["port"]["default"] = None
    assert texts(write("a.jsonl", [given])) == [
        tokenizer.apply_chat_template(given["messages"], given["tools"], tokenize=False)
    ]


@pytest.mark.parametrize("nullable", [{"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}])
def test_a_null_argument_comes_back_from_a_table_if_its_tool_requires_it(nullable, tokenizer):
    rows = [typed("f", {"port": nullable}, port=port) for port in (None, "Hull")]
    rows += [typed("g", {"port": nullable, "day": {"type": "integer"}}, port=None, day=2)]
    expected = [tokenizer.apply_chat_template(one["messages"], one["tools"], tokenize=False) for one in rows]
    rows = [one | {"tools": json.dumps(one["tools"])} for one in rows]
    for name in saved(rows):
        assert texts(name) == expected, name


def test_a_call_whose_optional_argument_may_have_been_null_is_counted():
    rows = [typed("f", {"a": {"type": "string"}, "b": {"type": "string"}}, a="x", b=b) for b in (None, "y")]
    for one in rows:
        one["tools"][0]["function"]["parameters"]["required"] = ["a"]
    texts(saved(rows)[1], notes=(notes := Counter()))
    assert sum(notes[note] for note in notes if "one schema" in note) == len(rows)


SHARED = [
    {"from": "human", "value": "q"},
    {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
    {"from": "observation", "value": "r"},
    {"from": "gpt", "value": "a"},
]
CALL = '[{"type": "function", "function": {"name": "f", "arguments": {}}}]'
LAYOUTS = {
    "alpaca": ({"instruction": "q", "input": "i", "output": "a"}, "user:q\n\ni"),
    "no input": ({"instruction": "q", "input": "", "output": "a", "system": None}, "user:q"),
    "system": ({"prompt": "q", "completion": "a", "system": "s"}, "system:s|user:q"),
    "two systems": (
        {"messages": [{"role": "system", "content": "t"}, *turns("q", "a")], "system": "s"},
        "system:s\n\nt|user:q",
    ),
    "sharegpt": ({"conversations": SHARED, "tools": "[]"}, f"user:q|assistant:{CALL}|tool:r"),
    "repeated prompt": ({"prompt": "q", "completion": turns("q", "a")}, "user:q"),
    "json as text": (
        {"prompt": '[{"name": "Ann", "role": "user"}]', "completion": "a"},
        'user:[{"name": "Ann", "role": "user"}]',
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_without_an_option(layout):
    given, expected = LAYOUTS[layout]
    prompt = "".join(f"<|turn|>{turn}<|end|>" for turn in expected.split("|")) + "<|turn|>assistant:"
    pd.DataFrame([given]).to_csv("a.csv")
    for name in (write("a.jsonl", [given]), "a.csv"):
        assert texts(name) == [f"{prompt}a<|end|>"]
        assert texts(name, "predict") == [prompt]


def test_without_a_template_a_blank_line_follows_an_instruction():
    templates.tokenizer(None).save_pretrained("base")
    name = write("a.jsonl", [LAYOUTS["alpaca"][0]])
    assert texts(name, tokenizer_name_or_path="base") == ["q\n\ni\n\na<|eos|>"]
    assert texts(name, "predict", tokenizer_name_or_path="base") == ["q\n\ni\n\n"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss_mask": 0}])
def test_a_marked_turn_is_only_context(mark, tokenizer):
    messages = turns("q", "wrong", "again", "right")
    messages[1] |= mark
    name = write("a.jsonl", [{"messages": messages}])
    data = LLMDataModule(train_file=name, tokenizer_name_or_path="tiny", hold_out=0)
    assert tokenizer.decode([label for label in data.samples("train")[0]["labels"] if label >= 0]) == "right<|end|>"


def test_a_column_may_first_come_in_a_later_row():
    rows = [{"prompt": "q"}, {"prompt": "q", "system": "s", "chat_template_kwargs": {"mood": "!"}}]
    assert texts(write("a.jsonl", rows), "predict", chat_template_kwargs={"mood": "?"}) == [
        "q",
        "!<|turn|>system:s<|end|><|turn|>user:q<|end|><|turn|>assistant:",
    ]


def test_what_cannot_be_learnt_as_it_stands_is_refused():
    datasets.Dataset.from_list([{"messages": turns("q", "a")}, {"messages": turns(*"qa" * 501)}]).to_csv("long.csv")
    datasets.Dataset.from_list([row("q", "f", shares=[1 / 3])]).to_csv("rounded.csv")
    pd.DataFrame([{"prompt": str(turns("q", "a", "q"))[:-9], "completion": "a"}]).to_csv("cut.csv")
    both = {"prompt": json.dumps(turns("q")), "completion": json.dumps(turns("q", "a")[1:])}
    half = [*turns("q"), {"role": "assistant", "content": "a", "weight": 0.5}]
    for name, message in {
        "long.csv": "row 3 has `...` where NumPy left items out",
        "rounded.csv": "row 2 has numbers that NumPy rounded",
        write("both.jsonl", [both]): "line 1 has a prompt and a completion that are text, but .* save them as lists",
        write("history.jsonl", [{"instruction": "q", "output": "a", "history": ["q", "a"]}]): "no list of .* pairs",
        "cut.csv": "row 2 has a list of messages that is cut off",
        write("half.jsonl", [{"messages": half}]): "line 1 has the `weight` 0.5",
        write("tools.jsonl", [{"messages": half[:1], "tools": "f"}]): "line 1 has 'f' in place of JSON objects",
        write("call.jsonl", [row("q", None)]): "line 1 has a tool call in message 2 that is no object with a `name`",
        write("dpo.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}]): "preference tuning is not offered",
    }.items():
        with pytest.raises(RecipeError, match=message):
            texts(name)
    assert texts("dpo.jsonl", completion_column="chosen") == ["<|turn|>user:q<|end|><|turn|>assistant:a<|end|>"]
