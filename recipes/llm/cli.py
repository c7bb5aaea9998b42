"""What the command line adds for this recipe: tokens per second, and a `predict` that continues."""

import json
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from ..common.cli import RecipeCLI
from ..common.cli.predictions import PredictionWriter
from ..common.cli.report import Report


class LLMCLI(RecipeCLI):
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
        if stage == "predict" and self.model.lora_rank and not (self.options.ckpt_path or self.model.adapter_config):
            rank_zero_warn("`--model.lora_rank` has no effect without `--ckpt_path`. Or give an adapter as the model.")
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
    """Also prints the answer to a single prompt, and scores the answers to inputs that have a reference."""

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_predict_end(trainer, pl_module)
        if self.file is None:
            return
        if pl_module.datamodule.prompt is not None:
            print(f"\n{json.loads(self.path.read_bytes())['prediction']}")
        with self.path.open("rb") as file:
            rows = (row for row in map(json.loads, file) if isinstance(row.get("reference"), str))
            matches = [row["prediction"].strip() == row["reference"].strip() for row in rows]
        if matches:
            pl_module.summary["exact_match"] = sum(matches) / len(matches)
