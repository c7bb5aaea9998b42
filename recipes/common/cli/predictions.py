"""`predictions.jsonl`: written as results come, delivered in input order, continued after an interruption."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from ..ranks import gather


class PredictionFile:
    """Until `finish`, results wait in a file beside `path`, in the order of their arrival."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self._path, self._partial = path, path.with_suffix(".partial")
        self._file = self._partial.open("a+b")
        self._offsets: dict[int, int] = {}
        self._file.seek(0)
        end = 0
        for line in self._file if resume else ():
            if line.endswith(b"\n"):  # a kill may have cut the last one short
                self._offsets[json.loads(line)[0]] = end
                end += len(line)
        self._file.truncate(end)

    @property
    def done(self) -> set[int]:
        """The input positions that have a result."""
        return set(self._offsets)

    def add(self, results: Mapping[int, Mapping[str, Any]]) -> None:
        for position, result in results.items():
            self._offsets[position] = self._file.seek(0, 2)
            self._file.write(f"{json.dumps([position, result])}\n".encode())
        self._file.flush()

    def finish(self) -> None:
        ordered = self._path.with_suffix(".ordered")
        with self._file, ordered.open("w", encoding="utf-8") as file:
            for _, offset in sorted(self._offsets.items()):
                self._file.seek(offset)
                line = json.dumps(json.loads(self._file.readline())[1], ensure_ascii=False)
                print(line.translate(_LINE_BREAKS), file=file)
        ordered.replace(self._path)
        self._partial.unlink()


# JSON allows these in a string, but `str.splitlines` and some editors break the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class PredictionWriter(Callback):
    """Rank 0 writes what each rank's `predict_step` returns: `{input position: {"prediction": ...}}`."""

    def __init__(self, path: Path, *, resume: bool = False) -> None:
        self.path, self.resume = path, resume
        self.file: PredictionFile | None = None

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = PredictionFile(self.path, resume=self.resume)

    @override
    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        for results in gather(outputs):
            if self.file is not None:
                self.file.add(results)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.file is not None:
            self.file.finish()
