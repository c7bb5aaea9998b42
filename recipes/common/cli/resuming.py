"""Refuses to go on with a run whose input or settings have changed."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import yaml

from .. import migration
from ..errors import RecipeError
from . import outputs
from .predictions import job_path

# These change no result, or are checked by what they hold and not by their names.
_FREE = """data.*_file data.dataset_name data.batch_size data.num_workers data.cache_dir data.keep_columns
    model.model_name_or_path model.gradient_checkpointing model.trust_remote_code model.latency_runs model.bucket_size
    model.tensor_parallel model.merge_lora model.lora_embeddings model.vocab_size"""
_FREE_IN = {
    "fit": """model.learning_rate model.warmup_steps model.lr_schedule model.max_new_tokens model.num_beams
        model.generation model.rouge model.sample_prompts model.num_inference_steps model.guidance_scale""",
    "predict": "model.learning_rate model.warmup_steps model.lr_schedule model.weight_decay data.hold_out",
}


def require_same_settings(folder: Path, command: str, config: str) -> None:
    if not (saved := outputs.config_path(folder, command)).exists():
        return
    before, now = _settings(saved.read_text(encoding="utf-8"), command), _settings(config, command)
    for name in sorted(before.keys() & now.keys()):
        if before[name] != now[name]:
            _refuse(folder, f"had `--{name} {json.dumps(before[name])}`, and now it is {json.dumps(now[name])}")


def _settings(config: str, command: str) -> dict[str, Any]:
    options = yaml.safe_load(config)
    flat = {f"{part}.{name}": value for part in ("model", "data") for name, value in options[part].items()}
    flat["seed_everything"] = options["seed_everything"]
    if command == "predict":
        flat["trainer.precision"] = options["trainer"]["precision"] or "32-true"
    free = f"{_FREE} {_FREE_IN[command]}".split()
    return {name: value for name, value in flat.items() if not any(fnmatchcase(name, pattern) for pattern in free)}


def require_same_training_data(folder: Path, checkpoint: dict[str, Any], data: Any) -> None:
    digest = data.digests.get("train")
    if not migration.is_outdated(checkpoint, data) and checkpoint.get("data_digest") not in (None, digest):
        _refuse(folder, "had other training data")


def require_same_job(folder: Path, job: dict[str, Any], data: Any) -> None:
    if migration.has_outdated_job(folder, data):
        return
    for part, saved in json.loads(job_path(folder).read_text()).items():
        if job[part] != saved and part != "data_version":
            _refuse(folder, f"had another {part}")


def _refuse(folder: Path, difference: str) -> NoReturn:
    raise RecipeError(
        f"The interrupted run in {folder} {difference}. Resume with its own, or start again with `--overwrite`."
    )
