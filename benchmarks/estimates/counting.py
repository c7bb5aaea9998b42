"""Runs a module as `lightning-hpu estimate` does, and gives the estimate as an object."""

import argparse
import os

from lightning_hpu._check.estimating import Estimating
from lightning_hpu._command import scripts
from lightning_hpu._core.processes import for_ranks, in_forks
from lightning_hpu.diagnostics.estimate import Estimate


def estimate(module: str, *arguments: object, **variables: str) -> Estimate:
    command = argparse.Namespace(script=module, is_module=True, arguments=list(map(str, arguments)))
    with scripts.runners(command) as new_runner, new_runner() as runner:
        (result,) = in_forks(Estimating(runner).run, for_ranks({**os.environ, **variables}, 1))
    if isinstance(result, str):
        raise RuntimeError(result)
    return result
