"""Where a model comes from, and what to say when it is not there."""

import hashlib
from pathlib import Path

from .errors import RecipeError

_OPTION = "`--model.model_name_or_path`"
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
_WEIGHTS = (".safetensors", ".bin", ".ckpt", ".pt", ".distcp")
_SAMPLES, _SAMPLE_BYTES = 64, 1024


def locate(name: str | None) -> str | None:
    """The name as the model libraries take it. They would look a wrong path up on the hub."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.suffix == ".ckpt" and (path.parent.name == "checkpoints" or path.is_dir()):
        raise RecipeError(
            f"{name} is a checkpoint. Give it as `--ckpt_path`, or its run's `model` folder as {_OPTION}."
        )
    if not any((path / config).exists() for config in _CONFIGS):
        if (path / "model").is_dir():
            raise RecipeError(f"{name} is the folder of a run. Give its model, {path / 'model'}, as {_OPTION}.")
        if (path / "checkpoints").is_dir():
            raise RecipeError(f"{name} is a run that has no model yet. Finish it with `--resume`.")
    if not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise RecipeError(f"{name}: there is no such folder. Give {_OPTION} a model's folder, or its name on the hub.")
    return str(path) if path.exists() else name


def explain(error: BaseException, name: str | None) -> str | None:
    """One line for what the model libraries say in many."""
    kinds, cause = set(), error
    while True:
        kinds.add(type(cause).__name__)
        if (earlier := cause.__cause__ or cause.__context__) is None:
            break
        cause = earlier
    if "trust_remote_code" in str(error):
        return "the model comes with code of its own. To run it, pass `--model.trust_remote_code true`."
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and log in with `hf auth login`."
    if kinds & {"RepositoryNotFoundError", "HFValidationError", "LocalEntryNotFoundError", "HfHubHTTPError"}:
        return (
            f"{name} is no folder here, and no model of that name came from the hub. Check the spelling of {_OPTION}"
            " and the network. For a private or gated model, log in with `hf auth login`."
        )
    if name and Path(name).exists() and not any(Path(name, config).exists() for config in _CONFIGS):
        return f"{name} holds no model. Give {_OPTION} the folder that has the config.json and the weights."
    return None


def fingerprint(name: str | None) -> str:
    """Changes with the weights in a file or folder, and not with their place. It reads little of each file."""
    path = Path(name or "")
    if not (name and path.exists()):
        return str(name)
    digest = hashlib.sha256()
    for weights in sorted(part for part in (path, *path.rglob("*")) if part.suffix in _WEIGHTS and part.is_file()):
        with weights.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(weights.stat().st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
