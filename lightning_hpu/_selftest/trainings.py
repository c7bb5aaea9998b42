"""Each strategy, precision and switch trains a small model, which must learn what plain PyTorch learns on the CPU."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import StrategyRegistry
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_hpu._core import bridge, config
from lightning_hpu._core.config import GaudiConfig
from lightning_hpu._selftest.cases import BOTH, EAGER, LAZY, Case

_STEPS, _CLIP = 6, 0.2
# The error as a share of what training changed. A wrong average or a lost step gives more than the largest.
_TOLERANCES = {"32-true": 0.01, "bf16-mixed": 0.05, "bf16-true": 0.05, "16-mixed": 0.05, "fp8": 0.15}


class _Model(LightningModule):
    def __init__(self, *, adam: bool, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh()) for _ in "12")
        self.net = nn.Sequential(*blocks, nn.Linear(8, 8))
        self.adam = adam

    def training_step(self, batch: Tensor) -> Tensor:
        return F.mse_loss(self.net(batch).float(), batch.float() + 1)

    def validation_step(self, batch: Tensor) -> None:
        self.answer = self.net(batch).float().cpu()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Unlike Adam, SGD shows a gradient that is wrongly scaled."""
        return torch.optim.AdamW(self.parameters(), 0.02) if self.adam else torch.optim.SGD(self.parameters(), 0.3)


class _SplitModel(_Model):
    def configure_model(self) -> None:
        """Split by columns, by rows, and by columns with a gathered result, which covers each collective of a plan."""
        plan = {"0.0": ColwiseParallel(), "1.0": RowwiseParallel(), "2": ColwiseParallel(output_layouts=Replicate())}
        if self.device_mesh is not None:
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def _train(strategy: str, switches: GaudiConfig, *, adam: bool = False, **options: Any) -> str:
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    data = torch.randn(_STEPS, ranks, 16, 8, generator=torch.Generator().manual_seed(1))
    questions = data[:3, 0]  # an inference graph is tried, captured, and only then replayed
    norm: Any = nn.RMSNorm if switches.use_fused_rms_norm else nn.Identity
    norm = nn.BatchNorm1d if "sync_batchnorm" in options else norm
    kind, own = (_SplitModel, data.flatten(1, 2)) if strategy == "hpu_model_parallel" else (_Model, data[:, rank])
    make = partial(kind, adam=adam or switches.use_fused_adam, norm=norm)

    warnings.filterwarnings("error", ".*cannot be replayed")  # the case would pass without its graphs
    warnings.filterwarnings("error", ".*runs as PyTorch's loop")
    entry, model = StrategyRegistry[strategy], make()
    Trainer(
        accelerator="hpu",
        strategy=entry["strategy"](**entry["init_params"], gaudi_config=switches),
        devices=ranks,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
        **options,
    ).fit(model, *(DataLoader(list(part), batch_size=None) for part in (own, questions)))  # type: ignore[arg-type]

    reference = make()
    before = reference.net.eval()(questions[-1])
    optimizer = reference.train().configure_optimizers()
    for batch in data.flatten(1, 2):
        reference.training_step(batch).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), options.get("gradient_clip_val", torch.inf))
        optimizer.step()
        optimizer.zero_grad()
    after = reference.net.eval()(questions[-1])

    error = ((model.answer - after).norm() / (after - before).norm()).item()
    tolerance = _TOLERANCES[options.get("precision", "32-true")]
    if not error < tolerance:
        raise AssertionError(f"the result is off by {error:.2%} of what was learnt; {tolerance:.0%} is allowed")
    fallbacks = bridge.cpu_fallbacks()
    return f"off by {error:.2%}" + f"; on the CPU: {fallbacks}" * bool(fallbacks)


def _case(
    name: str, modes: tuple[str, ...], strategy: str = "hpu_single", switches: Any = None, **options: Any
) -> Case:
    gaudi = GaudiConfig(**switches or {})
    return Case(
        name,
        "Training gives what plain PyTorch gives on the CPU.",
        partial(_train, strategy, gaudi, **options),
        modes,
        ranks=1 if strategy == "hpu_single" else 2,
        needs="deepspeed" if "deepspeed" in strategy else "",
        prepare=partial(config.export_autocast_lists, gaudi, os.environ, too_late=False),
    )


def cases() -> Iterator[Case]:
    for strategy in ("hpu_single", "hpu_fast_ddp", "hpu_ddp", "hpu_deepspeed_stage_2", "hpu_deepspeed_stage_3"):
        yield _case(f"strategy/{strategy}", BOTH, strategy)
    for strategy in ("hpu_deepspeed_stage_1", "hpu_fsdp"):
        yield _case(f"strategy/{strategy}", EAGER, strategy)
    yield _case("strategy/hpu_model_parallel", EAGER, "hpu_model_parallel", gradient_clip_val=_CLIP)
    yield _case("strategy/adamw_and_clipping", BOTH, "hpu_fast_ddp", adam=True, gradient_clip_val=_CLIP)
    yield _case("strategy/sync_batchnorm", BOTH, "hpu_fast_ddp", sync_batchnorm=True)
    for precision in ("bf16-mixed", "bf16-true", "16-mixed", "fp8"):
        yield _case(f"precision/{precision}", BOTH, precision=precision)
    for name, modes in {
        "use_hpu_graphs": LAZY,
        "torch_compile": EAGER,
        "pipelining_fwd_bwd": LAZY,
        "non_blocking_data_copy": BOTH,
        "use_fused_adam": BOTH,
        "use_fused_rms_norm": BOTH,
    }.items():
        yield _case(f"switch/{name}", modes, switches={name: True})
    yield _case("switch/use_fused_clip_norm", BOTH, switches={"use_fused_clip_norm": True}, gradient_clip_val=_CLIP)
    recommended = config.changes(GaudiConfig.recommended())
    yield _case("switch/recommended", BOTH, switches=recommended, gradient_clip_val=_CLIP)
    lists = {"autocast_bf16_ops": ["linear", "tanh"], "autocast_fp32_ops": ["mse_loss"]}
    yield _case("switch/autocast_ops", BOTH, switches=lists, precision="bf16-mixed")
