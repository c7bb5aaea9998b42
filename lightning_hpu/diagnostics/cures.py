"""Where one argument or one call cures a finding, this names it."""

import re
from dataclasses import replace

from lightning_hpu.diagnostics.report import Finding

_BY_MESSAGE = {
    r"bincount.* in torchmetrics\.": "Pass `deterministic=True` to the Trainer, or call"
    " `torch.use_deterministic_algorithms(True)`, so that it counts in fixed shapes.",
    # Only the metrics of classification take `validate_args`, and only those of aggregation `nan_strategy`.
    r" in torchmetrics\.functional\.classification\.\w+\.\w+_validation,": "Give the metric `validate_args=False`.",
    r" in torchmetrics\.aggregation\._cast_and_nan_check_input,": 'Give the metric `nan_strategy="disable"`.',
    r" in torchmetrics\.": "Keep predictions and targets, and update the metric once an epoch.",
    r" in torch\.distributions\.distribution\..* wait for": "Pass `validate_args=False` to the distribution, or call"
    " `torch.distributions.Distribution.set_default_validate_args(False)`.",
    r" in torch\.distributed\.tensor": "Leave the embedding whole, or split it with `ColwiseParallel`.",
    r" in torch\.nn\.utils\.rnn": "Run the layer on the padded batch, and take each row's last output with `gather`.",
    r" in transformers\.masking_utils": "Pass a 4D additive float mask, which Transformers takes without reading it.",
    r" in transformers\.generation": "`generate` waits for each token. The t5 and llm recipes decode in fixed shapes.",
    r"optimizer's step is compiled anew": "Give `OneCycleLR` or `CyclicLR` the argument `cycle_momentum=False`. Of an"
    " optimizer's numbers, only the learning rate may change in every step.",
    r"(input_ids|attention_mask|labels)'?\]?` came in": "Pass `pad_to_multiple_of=64` to the call of the"
    " tokenizer that pads, or collate with `BucketCollator` of `lightning_hpu.data`.",
}


def with_best_cure(finding: Finding) -> Finding:
    cure = next((cure for pattern, cure in _BY_MESSAGE.items() if re.search(pattern, finding.message)), finding.cure)
    return replace(finding, cure=cure)
