"""Every architecture of Transformers gets the CPU's loss and gradients on a card, or a refusal that names the cause."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.core.test_architectures import gradients_of
from tests.tiny_configs import tiny_config

# Each task's classes by model type, and the least share of them that must be compared.
TASKS = {
    "CausalLM": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 0.8),
    "MaskedLM": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, 0.8),
    "Seq2SeqLM": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 0.7),
    "ImageClassification": (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, 0.7),
}
REFUSALS = {"Complex datatype is not supported": "complex numbers"}
MOST_PARAMETERS = 30e6


def build(task, kind):
    torch.manual_seed(0)
    config = tiny_config(kind, {"is_decoder": True} if task == "CausalLM" else {})
    names = TASKS[task][0][kind]
    config.architectures = [names if isinstance(names, str) else names[0]]
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"It has {size} parameters.")
    return auto_class.from_config(config, dtype=torch.float32)


def make_batch(task):
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(4, 3, 64, 64)}
    ids, mask = torch.randint(4, 24, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 8:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, batch, device, seed=0):
    model = copy.deepcopy(model).to(device)
    torch.manual_seed(seed)
    output = model(**{name: value.to(device, copy=True) for name, value in batch.items()})
    loss = output.loss.mean() if "labels" in batch else -output[0].flatten(1).log_softmax(-1)[:, 0].mean()
    loss.backward()
    return {"loss": loss.detach().cpu(), **gradients_of(model)}


def reference(task, kind):
    """Return the model, a batch and the CPU's results. A model that draws at random in training is put in eval mode."""
    model = build(task, kind)
    batch = make_batch(task)
    for is_training in (True, False):
        first, second = (step(model.train(is_training), batch, "cpu", seed) for seed in range(2))
        if all(torch.equal(value, second.get(name, value + 1)) for name, value in first.items()):
            return model, batch, first
    raise ValueError("Its results are random or NaN.")


def outcome(task, kind):
    """Return what became of the architecture, and the details."""
    try:
        model, batch, expected = reference(task, kind)
    except Exception as error:  # no card has a part in this
        return "not buildable", repr(error)
    try:
        actual = step(model, batch, "hpu")
        largest = max(value.norm() for name, value in expected.items() if name != "loss")
        torch.testing.assert_close(actual, expected, atol=1e-5 * largest, rtol=1e-4)
    except Exception as error:
        cause = next((cause for message, cause in REFUSALS.items() if message in str(error)), None)
        return f"refused for {cause}" if cause else "wrong", repr(error)
    return "equal", ""


@pytest.mark.hpu
@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_loss_and_gradients_are_the_cpus(task, recwarn):
    """With `-s` it lists the architectures that were not compared."""
    kinds, floor = TASKS[task]
    outcomes = {kind: outcome(task, kind) for kind in kinds}
    totals = Counter(result for result, _ in outcomes.values())
    for kind, (result, details) in outcomes.items():
        if result != "equal":
            print(f"{kind}: {result}: {details[:200]}")
    print(task, dict(totals))
    assert {kind: details for kind, (result, details) in outcomes.items() if result == "wrong"} == {}
    assert totals["equal"] >= floor * len(outcomes)
    assert not [warning for warning in recwarn if "fused attention" in str(warning.message)]
