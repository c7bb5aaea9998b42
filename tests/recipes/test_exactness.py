"""Batch size, accumulation, padding and the number of ranks change no result."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes import tiny

recipes = pytest.mark.parametrize("recipe", ["bert", "t5"])


def joined_batch(recipe, tokenizer, rows):
    """All the training data as one batch for the model's own loss."""
    if recipe == "t5":
        labels = [torch.tensor(tokenizer(row["summary"]).input_ids) for row in rows]
        inputs = tokenizer(["w0 " + row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**inputs, "labels": pad_sequence(labels, batch_first=True, padding_value=-100)}
    batch = next(iter(tiny.build("bert", 7, tokenizer_name_or_path="tiny")[1].train_dataloader())).data
    labels = torch.full_like(batch["input_ids"], -100).scatter(1, batch["masked_positions"], batch["labels"])
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].long(), "labels": labels}


@recipes
@pytest.mark.parametrize(("batch_size", "accumulate", "ranks"), [(8, 1, 1), (4, 2, 1), (4, 1, 2), (3, 2, 2)])
def test_the_gradient_is_that_of_transformers_on_the_joined_batch(recipe, batch_size, accumulate, ranks):
    model, tokenizer = tiny.make_model(recipe)
    model(**joined_batch(recipe, tokenizer, tiny.make_data(recipe, 7))).loss.backward()

    def gradients():
        module, data = tiny.build(recipe, batch_size)
        seen = {}
        module.on_before_optimizer_step = lambda _: seen.update(
            {name: parameter.grad.cpu() for name, parameter in module.model.named_parameters()}
        )
        trainer(accumulate_grad_batches=accumulate).fit(module, data)
        return seen

    for found in fork_ranks(gradients, ranks=ranks):
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@recipes
def test_eleven_samples_score_the_same_on_one_two_and_three_ranks(recipe):
    tiny.make_model(recipe)
    tiny.make_data(recipe, 11)

    def scores(accelerator="hpu", batch_size=4):
        return trainer(accelerator).test(*tiny.build(recipe, batch_size, test_file="train.jsonl"), verbose=False)[0]

    expected = scores("cpu", batch_size=1)
    for ranks in (1, 2, 3):
        assert fork_ranks(scores, ranks=ranks, lazy=ranks == 2) == [pytest.approx(expected, rel=1e-5)] * ranks


@pytest.mark.parametrize(("ranks", "beams"), [(1, 1), (2, 3), (3, 1)])
def test_eleven_texts_give_the_summaries_of_transformers_in_input_order(ranks, beams):
    model, tokenizer = tiny.make_model("t5")
    texts = [row["text"] for row in tiny.make_data("t5", 11)]
    options = "--data.predict_file=train.jsonl", "--data.batch_size=4", f"--model.num_beams={beams}", "--output_dir=out"
    fork_ranks(lambda: bool(tiny.run("t5", "predict", *tiny.arguments("t5", *options, accelerator="hpu"))), ranks=ranks)
    expected = []
    for text in texts:
        tokens = model.eval().generate(
            **tokenizer("w0 " + text, return_tensors="pt"), max_new_tokens=6, num_beams=beams
        )
        expected.append({"text": text, "prediction": tokenizer.decode(tokens[0], skip_special_tokens=True)})
    assert tiny.predictions("out") == expected
    assert len({row["prediction"] for row in expected}) > 1
