"""What the command line adds for this recipe: tokens per second, and a `predict` that continues."""

import json
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from ..common.cli import RecipeCLI, reading
from ..common.cli.predictions import PredictionWriter
from ..common.cli.report import Report
from .answering import samples_of
from .row_losses import RowLossWriter


class LLMCLI(RecipeCLI):
    @override
    def report(self) -> Report:
        if self.subcommand == "predict":
            return TokenReport(unit="tokens", warmup_steps=0, count_samples=_new_tokens)
        return TokenReport(
            unit="tokens", warmup_steps=5, count_samples=lambda batch: sum(batch.data["tokens"][: batch.size])
        )

    @override
    def prepare_data(self, stage: str) -> None:
        super().prepare_data(stage)
        if stage == "fit" and self.options.ckpt_path:  # a sharded model is set up before it sees its checkpoint
            self.model.continue_from(reading.read_header(self._progress))
        if stage == "predict" and self.model.lora_rank and not (self.options.ckpt_path or self.model.files.adapter):
            rank_zero_warn("`--model.lora_rank` has no effect without `--ckpt_path`. Or give an adapter as the model.")
        switches = getattr(self.trainer.strategy, "gaudi_config", None)
        if stage == "predict" and switches and switches.torch_compile:
            rank_zero_info(
                "Each shape is compiled when it first comes, which takes minutes for a deep model. For a few prompts,"
                " `--lazy` starts sooner, as does a `--gaudi-config` without `torch_compile`."
            )

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer: Any = super().instantiate_trainer(**kwargs)
        if self.subcommand == "test":
            trainer.callbacks.append(RowLossWriter(self.folder.path / "losses.jsonl"))
        return trainer

    @override
    def predict_callbacks(self) -> list[Callback]:
        return [ContinuingWriter(self.folder.path / "predictions.jsonl", resume=self.folder.resume)]


def _new_tokens(records: Iterable[dict[str, Any]]) -> int:
    return sum(sample["new_tokens"] for record in records for sample in samples_of(record))


def _readings(sample: dict[str, Any]) -> list[str]:
    return [sample[name].strip() for name in ("prediction", "content") if isinstance(sample.get(name), str)]


class TokenReport(Report):
    """Counts tokens trained on or generated, where other recipes count samples."""

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        super().on_predict_batch_end(trainer, pl_module, outputs, outputs.values())


class ContinuingWriter(PredictionWriter):
    """Also prints the answers to a single prompt, and scores the answers to inputs that have a reference."""

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_predict_end(trainer, pl_module)
        if self.file is None:
            return
        data, matches, unscored = pl_module.datamodule, [], 0
        with self.path.open("rb") as file:
            for record in map(json.loads, file):
                samples = [record] if "samples" in data.keep_columns else samples_of(record)
                texts = [sample["prediction"] for sample in samples]
                if data.prompt is not None:
                    for number, text in enumerate(texts, 1):
                        print(f"\n[{number} of {len(texts)}]\n{text}" if len(texts) > 1 else f"\n{text}")
                if isinstance(reference := record.get("reference"), str):
                    wanted = {reference.strip(), reference.rpartition("</think>")[2].strip()}
                    matches.append([not wanted.isdisjoint(_readings(sample)) for sample in samples])
                unscored += "log_probability" not in record
        if matches:
            pl_module.summary["exact_match"] = sum(row[0] for row in matches) / len(matches)
            if len(matches[0]) > 1:
                pl_module.summary["exact_match_any"] = sum(map(any, matches)) / len(matches)
        if unscored:
            rank_zero_warn(
                f"An earlier release wrote {unscored:,} of these results, which have no `log_probability`."
                " For that, start again with `--overwrite`."
            )
