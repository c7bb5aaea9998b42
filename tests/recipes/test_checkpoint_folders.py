"""The folders of DeepSpeed and FSDP give their options, and are refused for other data or damage, as a file is."""

import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch._inductor.compile_fx  # noqa: F401  DeepSpeed would import it in every forked rank

from lightning_hpu.utilities import StoredCheckpoint
from lightning_hpu_recipes.common.errors import RecipeError
from tests.processes import fork_ranks
from tests.recipes import tiny
from tests.recipes.test_t5_sharded import SHARDED_FSDP

LAST = Path("out/checkpoints/last.ckpt")


def fit(*more):
    words = "--data.train_file=train.jsonl", "--model.rouge=false", "--output_dir=out", "--trainer.logger=false"
    words += "--trainer.enable_progress_bar=false", "--trainer.num_sanity_val_steps=0", "--trainer.devices=2"
    return tiny.run("t5", "fit", *tiny.arguments("t5", *words, *more, accelerator="hpu"))


def bytes_checked(path, ranks, **options):
    """Count the bytes of the records that each rank reads."""
    counts, stock = [], zipfile.ZipExtFile.read

    def read(self, *size):
        counts[-1] += len(data := stock(self, *size))
        return data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile.ZipExtFile, "read", read)
        for rank in range(ranks):
            counts.append(0)
            assert StoredCheckpoint(path).find_damage(rank, ranks, **options) is None
    return counts


@contextmanager
def damaged(path, kind):
    whole = path.read_bytes()
    middle = len(whole) // 2
    if kind == "missing":
        path.unlink()
    else:
        path.write_bytes(whole[:middle] + (bytes(4096) + whole[middle + 4096 :] if kind == "zeroed" else b""))
    yield
    path.write_bytes(whole)


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("strategy", "shard"),
    [
        pytest.param(SHARDED_FSDP, "__1_0.distcp", id="fsdp"),
        pytest.param(["--trainer.strategy=hpu_deepspeed_stage_3"], "*_1_*optim_states.pt", id="zero3"),
        pytest.param(
            ["--trainer.strategy=hpu_deepspeed_stage_2", "--trainer.precision=bf16-mixed"],
            "*_1_*optim_states.pt",
            id="zero2",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_folder_is_treated_as_a_file_is(strategy, shard):
    tiny.make_model("t5")
    tiny.make_data("t5", 9)
    tiny.make_data("t5", 9, "other.jsonl")

    def fit_and_resume():
        fit(*strategy, "--trainer.max_steps=1")
        with pytest.raises(RecipeError, match="other training data"):
            fit("--resume", "--data.train_file=other.jsonl")
        trainer = fit("--resume", "--trainer.max_steps=2", "--model.learning_rate=1e-3").trainer
        return [group["lr"] for group in trainer.optimizers[0].param_groups]

    assert fork_ranks(fit_and_resume, ranks=2) == [pytest.approx([1e-3] * 2)] * 2

    def validate_with_no_option():
        options = tiny.run("t5", "validate", f"--ckpt_path={LAST}", "--output_dir=alone").options
        return options.data.prefix

    assert fork_ranks(validate_with_no_option, cards=0) == ["w0 "]
    tolerance = 0.02 if "bf16" in strategy[-1] else 1e-5
    assert tiny.metrics("alone")["val_loss"] == pytest.approx(tiny.metrics("out")["val_loss"], rel=tolerance)

    # All bytes are checked once, in even shares. Only the pickle of the first file is read by every rank.
    with zipfile.ZipFile(min([*LAST.rglob("meta.pt"), *LAST.rglob("*model_states.pt")])) as first:
        header = sum(record.file_size for record in first.infolist() if "/data/" not in record.filename)
    header *= shard.endswith(".pt")
    (whole,), halves = bytes_checked(LAST, 1), bytes_checked(LAST, 2)
    assert sum(halves) == whole + header
    assert max(halves) - header < 0.65 * whole
    assert sum(bytes_checked(LAST, 256 if header else 3)) == whole + 255 * header
    if "stage_3" not in strategy[0]:
        assert sum(bytes_checked(LAST, 1, optimizers=False)) < 0.6 * whole

    for path in LAST.rglob("*"):
        for kind in ("missing", "cut", "zeroed") if path.suffix in (".pt", ".distcp", "") and path.is_file() else ():
            if path.name != "latest":  # which is not read
                with damaged(path, kind):
                    assert any(StoredCheckpoint(LAST).find_damage(rank, 2) for rank in range(2)), (path, kind)

    def refuse():
        with pytest.raises(RecipeError, match=r"_1_.* is cut short or damaged\. Put a good copy back"):
            fit("--resume", "--trainer.max_steps=3")

    with damaged(next(LAST.rglob(shard)), "zeroed"):
        assert [bool(StoredCheckpoint(LAST).find_damage(rank, 2)) for rank in range(2)] == [False, True]
        before = contents()
        fork_ranks(refuse, ranks=2)
        assert contents() == before

    if strategy is SHARDED_FSDP:
        on_one = "--resume", "--trainer.max_steps=3", "--data.batch_size=4", "--trainer.devices=1"
        assert fork_ranks(lambda: fit(*on_one).trainer.global_step) == [3]
