"""Fits a model's embedding to a tokenizer that has more tokens, and finds tokens that the model has never learnt."""

from typing import Any

import pyarrow.compute as pc
import torch

from ._internals import whole_shape

_SPLITS = {"fit": ("train", "validation"), "validate": ("validation",), "test": ("test",), "predict": ("predict",)}
# Of a row's usual length. In SmolLM2, unused tokens lie within 0.02 of one another, and learnt ones 0.12 to 1.4 apart.
_ALIKE = 0.05
_ROWS_AT_ONCE = 8192
_TOKEN_COLUMNS = ("input_ids", "labels", "source", "target")


def size(model: Any) -> int:
    """Count the rows of the model's embedding."""
    return whole_shape(model.get_input_embeddings().weight)[0]


def token_beyond(rows: int, data: Any, stage: str) -> int | None:
    """Find the highest token of a stage's data, if an embedding of so many rows lacks it.

    The data decides, since some models come with a tokenizer that has a few tokens more, which no text uses.
    """
    if not hasattr(data, "samples") or len(data.tokenizer) <= rows:
        return None
    highest = 0
    for samples in filter(None, map(data.samples, _SPLITS[stage])):
        columns = [name for name in _TOKEN_COLUMNS if name in samples.column_names]
        for table in samples.select_columns(columns).with_format("arrow").iter(1024):
            highest = max(highest, *(pc.max(pc.list_flatten(table[name])).as_py() or 0 for name in columns))
    return highest if highest >= rows else None


def unlearnt_labels(model: Any, data: Any) -> list[int]:
    """List the added tokens among the training labels whose row in the head is nearly another token's.

    A base model has such rows for the tokens of its chat template. No change below the head can tell them apart.
    """
    from peft.utils.integrations import gather_params_ctx

    labels = data.samples("train").select_columns("labels").with_format("arrow").iter(1024)
    used = {token for table in labels for token in pc.unique(pc.list_flatten(table["labels"])).to_pylist()}
    tokens = sorted(used.intersection(data.tokenizer.get_added_vocab().values()))
    head = model.get_output_embeddings().weight
    with gather_params_ctx([head], modifier_rank=None), torch.no_grad():
        parts, rows = head.cpu().split(_ROWS_AT_ONCE), head.cpu()[tokens].float()
        distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], dim=1)
        usual = torch.cat([part.float().norm(dim=1) for part in parts]).median()
    return [token for token, row in zip(tokens, distances, strict=True) if (row < _ALIKE * usual).sum() > 1]


def describe(token: int, rows: int, tokenizer: Any) -> str:
    """Say which token the model lacks."""
    return (
        f"The tokenizer has {len(tokenizer):,} tokens and the model only {rows:,}, so it lacks"
        f" {tokenizer.convert_ids_to_tokens(token)!r}, which is in the data."
    )


def resize(model: Any, rows: int) -> None:
    """Resize the embedding and the head. New rows are the mean of the old ones.

    Transformers adds a trace of noise to that mean, which would differ among ranks, and loses the rows under ZeRO-3.
    """
    if (before := size(model)) == rows:
        return
    from peft.utils.integrations import gather_params_ctx

    model.resize_token_embeddings(rows, mean_resizing=False)
    for table in tables(model) if rows > before else ():
        with gather_params_ctx([table]), torch.no_grad():
            table[before:] = table[:before].mean(0, dtype=torch.float32)


def tables(model: Any) -> list[Any]:
    """List the parameters that have a row for each token."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return list({id(table): table for layer in layers for table in layer.parameters()}.values())
