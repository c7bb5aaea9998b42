"""What the command line adds for this recipe: tokens per second, and a `predict` that continues."""

import hashlib
import json
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from ..common.cli import RecipeCLI
from ..common.cli.predictions import PredictionWriter
from ..common.cli.report import Report
from ..common.errors import RecipeError

_DECODING_SWITCHES: dict[str, Any] = {"lazy": {"use_hpu_graphs": "inference"}, "eager": {"torch_compile": True}}


class LLMCLI(RecipeCLI):
    @override
    def switches(self) -> dict[str, dict[str, Any]]:
        return super().switches() or (_DECODING_SWITCHES if self.subcommand == "predict" else {})

    @override
    def report(self) -> Report:
        if self.subcommand == "predict":
            return TokenReport(
                unit="tokens", warmup_steps=0, count_samples=lambda ended: sum(row["new_tokens"] for row in ended)
            )
        return TokenReport(
            unit="tokens", warmup_steps=5, count_samples=lambda batch: sum(batch.data["tokens"][: batch.size])
        )

    @override
    def prepare_data(self, stage: str) -> None:
        super().prepare_data(stage)
        switches = getattr(self.trainer.strategy, "gaudi_config", None)
        if stage == "predict" and switches and switches.torch_compile:
            rank_zero_info(
                "Each shape is compiled when it first comes, which takes minutes for a deep model. For a few prompts,"
                " `--lazy` starts sooner, as does a `--gaudi-config` without `torch_compile`."
            )

    @override
    def predict_callbacks(self) -> list[Callback]:
        return [ContinuingWriter(self.folder.path / "predictions.jsonl", resume=self.folder.resume)]


class TokenReport(Report):
    """Counts tokens trained on or generated, where other recipes count samples."""

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        super().on_predict_batch_end(trainer, pl_module, outputs, outputs.values())


class ContinuingWriter(PredictionWriter):
    """Tells the module which prompts an interrupted run has finished, if that run had the same job."""

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_predict_start(trainer, pl_module)
        done, is_same_job = set(), True
        if self.file is not None:
            note, job = self.path.with_suffix(".job"), _fingerprint(pl_module)
            done = self.file.done
            if is_same_job := not done or (note.exists() and note.read_text() == job):
                note.write_text(job)
        pl_module.done, is_same_job = trainer.strategy.broadcast((done, is_same_job))
        if not is_same_job:
            raise RecipeError(
                f"The interrupted run in {self.path.parent} had other prompts, or another model, seed or generation"
                " setting. Resume with its own, or start again with `--overwrite`."
            )
        if done:
            rank_zero_info(f"{len(done):,} prompts are done already.")

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_predict_end(trainer, pl_module)
        if self.file is not None:
            self.path.with_suffix(".job").unlink()
            if pl_module.datamodule.prompt is not None:
                print(f"\n{json.loads(self.path.read_bytes())['prediction']}")


def _fingerprint(module: Any) -> str:
    data = module.datamodule
    settings = [module.model_name_or_path, module.max_new_tokens, module.generation, data.seed]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for rows in data.samples("predict").select_columns("input_ids").iter(1000):
        digest.update(json.dumps(rows["input_ids"]).encode())
    return digest.hexdigest()
