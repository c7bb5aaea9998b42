"""The T5 recipe's command line under DeepSpeed and FSDP, against the same run on the CPU."""

import pytest
import torch
import torch._inductor.compile_fx  # DeepSpeed would import it in every forked rank
from transformers import AutoModelForSeq2SeqLM

from tests.processes import fork_ranks
from tests.recipes import tiny

SHARDED_FSDP = (
    "--trainer.strategy=lightning_hpu.HPUFSDPStrategy",
    "--trainer.strategy.state_dict_type=sharded",
)


def command(name, folder, *more, accelerator="hpu"):
    files = "--data.train_file=train.jsonl", "--data.validation_file=held.jsonl", "--data.predict_file=held.jsonl"
    options = "--model.learning_rate=1e-3", "--model.max_new_tokens=3"
    quiet = "--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.num_sanity_val_steps=0"
    tiny.run(
        "t5",
        name,
        *tiny.arguments("t5", *files, *options, *quiet, f"--output_dir={folder}", *more, accelerator=accelerator),
    )


def fit_resume_and_predict(folder, *strategy):
    options = "--trainer.devices=2", *strategy
    command("fit", folder, *options, "--trainer.max_epochs=1")
    command("fit", folder, *options, "--trainer.max_epochs=2", "--resume")
    command("predict", f"{folder}-predict", *options, f"--ckpt_path={folder}/checkpoints/last.ckpt")


@pytest.mark.parametrize(
    ("strategy", "lazy"),
    [(["--trainer.strategy=hpu_deepspeed_stage_3"], True), (SHARDED_FSDP, False)],
    ids=["deepspeed", "fsdp"],
)
def test_fit_resume_validate_predict_and_export(strategy, lazy):
    start, tokenizer = tiny.make_model("t5")
    tiny.make_data("t5", 4)
    held = tiny.make_data("t5", 3, "held.jsonl")
    options = "--trainer.max_epochs=2", "--data.batch_size=4"
    fork_ranks(lambda: command("fit", "cpu", *options, accelerator="cpu"), cards=0)
    fork_ranks(lambda: fit_resume_and_predict("hpu", *strategy), ranks=2, lazy=lazy)

    expected, exported = tiny.weights("cpu"), tiny.weights("hpu")
    assert exported.keys() == expected.keys()
    for name, weight in expected.items():  # Adam magnifies rounding wherever a gradient is next to zero
        assert torch.dist(exported[name], weight) < 0.02 * torch.dist(start.state_dict()[name], weight), name
    for name in ("val_loss", "val_rouge1"):
        assert tiny.metrics("hpu")[name] == pytest.approx(tiny.metrics("cpu")[name], rel=1e-3)

    model, report = AutoModelForSeq2SeqLM.from_pretrained("hpu/model", output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == ["T5ForConditionalGeneration"]
    inputs = tokenizer([f"w0 {row['text']}" for row in held], padding=True, return_tensors="pt")
    written = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=3), skip_special_tokens=True)
    assert [row["prediction"] for row in tiny.predictions("hpu-predict")] == written
