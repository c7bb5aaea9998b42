import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_hpu_recipes.common.errors import RecipeError
from tests.recipes.llm import tiny
from tests.recipes.tiny import metrics, predictions

TEMPLATE = (
    "<s>{% for m in messages %} {{ {'system': 'w18', 'user': 'w19', 'assistant': 'w20'}[m.role] }} {{ m.content }} </s>"
    "{% endfor %}{% if add_generation_prompt %} w20{% endif %}"
)
PAIRS = [("w1 w2", "w3"), ("w4", "w5 w6 w7"), ("w8 w9 w10", "w11")]
FIT = "--data.train_file=chat.jsonl", "--data.hold_out=0", "--data.max_length=32", "--model.learning_rate=1e-2"


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def save(kind="llama", **sizes):
    model, tokenizer = tiny.save(kind, **sizes)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("tiny")
    write("chat.jsonl", [{"id": at, "messages": turns(*pair)} for at, pair in enumerate(PAIRS)])
    return model, tokenizer


def validate(name, *words):
    tiny.run("validate", f"--data.validation_file={name}", "--data.max_length=32", "--overwrite", *words)
    return metrics("out")["val_loss"]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_every_way_of_saving_gives_the_loss_of_each_answer_alone(kind):
    model, tokenizer = save(kind)
    total = count = 0
    for question, answer in PAIRS:
        prompt, wanted = tokenizer.encode(f"w19 {question} </s> w20"), tokenizer.encode(f"{answer} </s>")[1:]
        loss = model(torch.tensor([prompt + wanted]), labels=torch.tensor([[-100] * len(prompt) + wanted])).loss
        total, count = total + loss.item() * len(wanted), count + len(wanted)
    table = pd.DataFrame({"messages": [turns(*pair) for pair in PAIRS]})
    table.to_csv("pandas.csv"), table.to_parquet("chat.parquet"), table.to_json("chat.json", orient="records", indent=2)
    table["messages"].map(json.dumps).to_csv("json.tsv", sep="\t", index=False)
    pd.DataFrame(PAIRS, columns=["Prompt", "Completion"]).to_csv("pairs.csv", sep=";", index=False)
    shared = [{"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in PAIRS]
    lists = [{"prompt": turns(a), "completion": turns(a, b)[1:]} for a, b in PAIRS]
    names = (
        "pandas.csv",
        "chat.parquet",
        "chat.json",
        "json.tsv",
        "pairs.csv",
        write("s.jsonl", shared),
        write("l.jsonl", lists),
    )
    for name in ("chat.jsonl", *names[: 99 if kind == "llama" else 0]):
        assert validate(name) == pytest.approx(total / count, rel=1e-5), name


def test_long_conversations_are_counted_and_broken_ones_are_named(caplog):
    save()
    validate(write("long.jsonl", [{"messages": turns(*texts)} for texts in (("w1", "w2 " * 40), ("w1 " * 40, "w2"))]))
    assert "1 answers truncated at 32 tokens" in caplog.text
    assert "1 answers skipped, which start beyond 32 tokens" in caplog.text
    with pytest.raises(RecipeError, match=r"bad\.jsonl: line 2 has the role 'robot'"):
        validate(
            write("bad.jsonl", [{"messages": turns("w1", "w2")}, {"messages": [{"role": "robot", "content": "w1"}]}])
        )


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_rows_are_as_long_as_the_longest_conversation_needs(kind):
    save(kind, max_position_embeddings=700)
    rows = [{"messages": turns("w1 " * words, "w2 w3")} for words in (1, 600, 30)]
    data = tiny.run("validate", f"--data.validation_file={write('long.jsonl', rows)}").datamodule
    samples = data.samples("validation")
    assert sum(samples["tokens"]) == 3 * 3
    assert {len(row) for row in samples["input_ids"]} == {640}


def test_a_run_of_format_2_on_conversations_goes_on_and_one_on_documents_is_unchanged():
    save()
    tiny.write_texts("texts.jsonl", "text", 30)
    for name in ("texts", "chat"):
        words = *FIT, f"--data.train_file={name}.jsonl", "--data.batch_size=1", "--data.max_length=12"
        data = tiny.run("fit", *words, "--trainer.max_steps=1", folder=name).datamodule
        checkpoint = torch.load(path := f"{name}/checkpoints/last.ckpt")
        assert (checkpoint["data_version"], data.data_version) == (3, 2 if name == "texts" else 3)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["samples"] += 1
    torch.save(checkpoint | {"data_version": 2, "data_digest": 7}, path)
    with pytest.warns(UserWarning, match="goes on with today's preparation"):
        assert tiny.run("fit", "--resume", "--trainer.max_steps=3", folder="chat").trainer.global_step == 3


def test_predict_takes_conversations_a_system_prompt_and_stop_strings():
    model, tokenizer = save()
    prompts = [tokenizer.encode(f"w18 w0 </s> w19 {question} </s> w20") for question, _ in PAIRS]
    whole = [
        tokenizer.decode(tiny.generate(model, one, 20, eos_token_id=None), skip_special_tokens=True) for one in prompts
    ]
    stop = f" {whole[0].split()[3]} "
    words = (
        "--data.predict_file=chat.jsonl",
        "--data.system_prompt=w0",
        "--data.keep_columns=[id]",
        "--data.batch_size=2",
    )
    tiny.run(
        "predict",
        *words,
        "--model.max_new_tokens=20",
        f"--model.generation={{eos_token_id: null, stop_strings: '{stop}'}}",
    )
    rows = predictions("out")
    assert [row["prediction"] for row in rows] == [text.partition(stop)[0] for text in whole]
    assert [(row["id"], row["reference"]) for row in rows] == list(enumerate(answer for _, answer in PAIRS))
    assert rows[0]["new_tokens"] < 20
    assert metrics("out")["exact_match"] == 0


def test_a_prompt_keeps_its_whitespace_its_hash_and_one_start_token():
    tiny.save()
    for prompt in ("# w1", "  w1\n", "~", "<s> w1"):
        data = tiny.run("predict", "--data.prompt", prompt, "--model.max_new_tokens=1", "--overwrite").datamodule
        assert predictions("out")[0]["prompt"] == prompt
        assert data.samples("predict")[0]["input_ids"].count(1) == 1


def test_an_adapter_is_exported_alone_trained_further_and_generates():
    _, tokenizer = save()
    lora = "--model.lora_rank=2", "--model.lora_targets=[q_proj,v_proj]", "--model.lora_dropout=0.1"
    tiny.run("fit", *FIT, *lora, "--model.merge_lora=false", folder="first")
    assert not Path("first/model/config.json").exists()
    assert AutoTokenizer.from_pretrained("first/model").chat_template == TEMPLATE
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), "first/model")
    assert {name.split(".")[-4] for name, _ in adapted.named_parameters() if "lora_" in name} == {"q_proj", "v_proj"}
    adapter = "--model.model_name_or_path=first/model"
    tiny.run("predict", adapter, "--data.prompt=w19 w1 </s> w20", "--model.max_new_tokens=8", folder="answers")
    assert predictions("answers") == tiny.records(adapted.merge_and_unload(), tokenizer, ["w19 w1 </s> w20"], 8)
    tiny.run("fit", *FIT, adapter, "--data.validation_file=chat.jsonl", folder="second")
    assert validate("chat.jsonl") > metrics("second")["val_loss_before"] > metrics("second")["val_loss"]
    assert validate("chat.jsonl", "--model.model_name_or_path=second/model") == pytest.approx(
        metrics("second")["val_loss"], rel=1e-4
    )
