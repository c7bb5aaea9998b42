"""`predictions.jsonl`: written as results come, delivered in input order, continued after an interruption."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_hpu.utilities import defer_sigterm

from .. import migration, models
from ..data import TextDataModule
from ..errors import RecipeError
from ..ranks import gather
from . import files


class PredictionFile:
    """Until `finish`, results wait in a file beside `path`, in the order of their arrival."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self._path, self._partial = path, path.with_suffix(".partial")
        self._offsets: dict[int, int] = {}
        self._end = 0
        if resume and self._partial.exists():
            with self._partial.open("rb") as file:
                for line in filter(lambda line: line.endswith(b"\n"), file):  # a kill may have cut the last one short
                    self._offsets[self._position_of(line)] = self._end
                    self._end += len(line)

    def _position_of(self, line: bytes) -> int:
        try:
            return int(json.loads(line)[0])
        except (ValueError, LookupError, TypeError):
            raise RecipeError(f"{self._partial} is damaged. Start again with `--overwrite`.") from None

    @property
    def done(self) -> set[int]:
        """The input positions that have a result."""
        return set(self._offsets)

    def add(self, results: Mapping[int, Mapping[str, Any]]) -> None:
        """The first call also drops what is not to be resumed."""
        with self._partial.open("ab") as file:
            file.truncate(self._end)
            for position, result in results.items():
                self._offsets[position] = self._end
                self._end += file.write(f"{json.dumps([position, result])}\n".encode())

    def finish(self, further: Iterable[Mapping[str, Any]] = ()) -> None:
        """`further` has more entries for each result, in input order."""
        entries = iter(further)
        with (
            self._partial.open("rb") as source,
            files.replacing(self._path) as ordered,
            ordered.open("w", encoding="utf-8") as file,
        ):
            for _, offset in sorted(self._offsets.items()):
                source.seek(offset)
                line = json.dumps({**next(entries, {}), **json.loads(source.readline())[1]}, ensure_ascii=False)
                print(line.translate(_LINE_BREAKS), file=file)
        self._partial.unlink()


# JSON allows these in a string, but `str.splitlines` and some editors break the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class PredictionWriter(Callback):
    """Rank 0 writes what each rank's `predict_step` returns: `{input position: {"prediction": ...}}`.

    On SIGTERM the run ends after the current batch.
    """

    def __init__(self, path: Path, *, resume: bool = False) -> None:
        self.path, self.resume = path, resume
        self.file: PredictionFile | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Before the loader is made, which leaves out what an interrupted run has done."""
        if stage != "predict":
            return
        self._has_sigterm = defer_sigterm(trainer)
        self.file = PredictionFile(self.path, resume=self.resume) if trainer.is_global_zero else None
        finished = trainer.strategy.broadcast(self.file.done if self.file else set())
        if (data := _data(trainer)) is not None:
            data.finished = finished
        if finished:
            rank_zero_info(f"{len(finished):,} results are there already.")

    @override
    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.file is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file.add({})
            files.write_text(
                job_path(self.path.parent),
                json.dumps(describe_job(trainer.lightning_module, _data(trainer), trainer.ckpt_path)),
            )

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if (data := _data(trainer)) is not None:
            outputs = {data.input_position(position): result for position, result in outputs.items()}
        of_ranks = gather(outputs)
        if self.file is not None:
            self.file.add({position: result for results in of_ranks for position, result in results.items()})
        if self._has_sigterm():
            raise SIGTERMException

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.file is not None:
            data = _data(trainer)
            self.file.finish(() if data is None else data.kept_columns())
            job_path(self.path.parent).unlink()


def job_path(folder: Path) -> Path:
    return folder / "predictions.job"


def describe_job(module: Any, data: TextDataModule | None, checkpoint: Any) -> dict[str, Any]:
    """What the options alone do not tell."""
    name = getattr(module, "model_name_or_path", None)
    loras = getattr(module, "lora_weights", None) or []
    return {
        "LoRA": list(map(models.fingerprint, [loras] if isinstance(loras, str) else loras)),
        "input": data and data.digests.get("predict"),
        "model": models.fingerprint(str(checkpoint) if checkpoint else name),
        "data_version": migration.FORMAT,
    }


def _data(trainer: Any) -> TextDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TextDataModule) else None
