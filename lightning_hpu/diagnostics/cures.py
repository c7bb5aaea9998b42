"""Where one argument or one call cures a finding, this names it."""

import re
from dataclasses import replace

from lightning_hpu.diagnostics.report import Finding

_BY_MESSAGE = {
    r"bincount.* in torchmetrics\.": "Pass `deterministic=True` to the Trainer, so that it counts in fixed shapes.",
    r"`unique` in torchmetrics\.| in torchmetrics\..* wait for": "Give the metric"
    " `validate_args=False`. Or keep predictions and targets, and update once an epoch.",
    r" in torchmetrics\.": "Keep predictions and targets, and update the metric once an epoch.",
    r" in torch\.distributions\..* wait for": "Pass `validate_args=False` to the distribution.",
    r" in torch\.nn\.utils\.rnn": "Run the layer on the padded batch, and take each row's last output with `gather`.",
    r" in transformers\.masking_utils": "Pass a 4D additive float mask, which Transformers takes without reading it.",
    r" in transformers\.generation": "`generate` waits for each token. The t5 and llm recipes decode in fixed shapes.",
    r"optimizer's step is compiled anew": "Give `OneCycleLR` or `CyclicLR` the argument `cycle_momentum=False`. Of an"
    " optimizer's numbers, only the learning rate may change in every step.",
    r"(input_ids|attention_mask|labels)'?\]?` came in": "Pass `pad_to_multiple_of=64` to the collator or the tokenizer,"
    " or collate with `BucketCollator` of `lightning_hpu.data`.",
}


def with_best_cure(finding: Finding) -> Finding:
    cure = next((cure for pattern, cure in _BY_MESSAGE.items() if re.search(pattern, finding.message)), finding.cure)
    return replace(finding, cure=cure)
