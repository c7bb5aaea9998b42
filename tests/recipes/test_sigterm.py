import os
import signal

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.processes import fork_ranks
from tests.recipes import tiny


class Terminate(Callback):
    batches = 0

    def on_validation_batch_start(self, trainer, *_):
        Terminate.batches += 1
        if trainer.global_rank == 1 and Terminate.batches == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_to_one_rank_ends_a_validation_on_both_after_that_batch():
    tiny.make_model("bert")
    tiny.make_data("bert", 24)

    def validate():
        options = "--data.validation_file=train.jsonl", f"--trainer.callbacks+={__name__}.Terminate", "--output_dir=out"
        with pytest.raises(SIGTERMException):
            tiny.run("bert", "validate", *tiny.arguments("bert", *options))
        return Terminate.batches

    assert fork_ranks(validate, ranks=2) == [2, 2]
