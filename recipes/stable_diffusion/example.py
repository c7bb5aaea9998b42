"""Trains the digits model, draws each digit 50 times, and asks a classifier what it sees."""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.svm import SVC

from ..common.cli import files
from ..common.cli.claims import new_run_folder
from . import digits
from .photos import frame, read_photo
from .pictures import contact_sheet

_IMAGES_PER_DIGIT = 50
_SHOWN = 12


def read_digits(images: Sequence[Image.Image]) -> tuple[list[int], float]:
    """What a classifier of the real digits sees in these, and its accuracy on the fifth of those that it never saw."""
    real, labels = digits.images()
    features, values, is_unseen = _features(real), np.array(labels), np.arange(len(real)) % 5 == 0
    classifier = SVC().fit(features[~is_unseen], values[~is_unseen])
    return classifier.predict(_features(images)).tolist(), classifier.score(features[is_unseen], values[is_unseen])


def _features(images: Sequence[Image.Image]) -> np.ndarray:
    return np.stack([frame(image, (digits.SIZE, digits.SIZE))[0].float().mean(0).flatten() for image in images])


def score(folder: Path) -> dict[str, float]:
    """Judge what `predict` drew in `folder`, and lay it out in `digits.png` with a column per digit."""
    records = [json.loads(line) for line in (folder / "predictions.jsonl").read_text(encoding="utf-8").splitlines()]
    images = [read_photo(folder / record["prediction"], record["prediction"]) for record in records]
    wanted = np.array([digits.PROMPTS.index(record["prompt"]) for record in records])
    columns = [np.flatnonzero(wanted == digit)[:_SHOWN] for digit in np.unique(wanted)]
    contact_sheet([images[at] for at in np.ravel(columns, "F")], len(columns)).save(folder / "digits.png")
    seen, on_real = read_digits(images)
    return {"digit_accuracy": float(np.mean(wanted == seen)), "classifier_accuracy": float(on_real)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to both `fit` and `predict`.")
    parser.add_argument("--output_dir", type=Path)
    given, rest = parser.parse_known_args()
    if (folder := given.output_dir and given.output_dir.expanduser()) is None:
        with new_run_folder("digits") as folder:
            folder.mkdir()
    drawing = [f"--model.model_name_or_path={folder / 'model'}", f"--data.images_per_prompt={_IMAGES_PER_DIGIT}"]
    for command in (["fit"], ["predict", *drawing]):
        program = [sys.executable, "-m", str(__package__), *command, "--preset=digits", f"--output_dir={folder}", *rest]
        if code := subprocess.run(program).returncode:
            sys.exit(code)
    scores, metrics = score(folder), folder / "metrics.json"
    files.write_text(metrics, json.dumps(json.loads(metrics.read_bytes()) | scores, indent=2) + "\n")
    print(
        f"\n{scores['digit_accuracy']:.1%} of the drawings show the digit that the prompt names, by a classifier that"
        f" reads {scores['classifier_accuracy']:.1%} of real digits right. See {folder / 'digits.png'}"
    )


if __name__ == "__main__":
    main()
