"""DeepSpeed's ZeRO on Gaudi, through DeepSpeed's own HPU back end."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Literal

from typing_extensions import override

from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.config import resolve
from lightning_hpu._core.parallel.zero import config as deepspeed_config
from lightning_hpu._core.parallel.zero import setup, weights
from lightning_hpu._core.parallel.zero.parallelism import ZeRO
from lightning_hpu._core.precision import without_autocast
from lightning_hpu.config import GaudiConfig

from .. import _internals
from .._internals import averaging, summary
from .._lightning import (
    DDPStrategy,
    DeepSpeedStrategy,
    ForwardRedirection,
    MisconfigurationException,
    Trainer,
    load_mapped,
    rank_zero_warn,
    validate_deepspeed_folder,
)
from ..plugins import HPUDeepSpeedPrecisionPlugin
from .card_hooks import CardHooks
from .rank_hooks import HCCLHooks

_FOR_LOSS_SCALING = ("loss_scale", "loss_scale_window", "min_loss_scale", "initial_scale_power", "hysteresis")
_FOR_INFERENCE = ("tensor_parallel", "dtype", "replace_with_kernel_inject", "enable_cuda_graph", "injection_policy")


class HPUDeepSpeedStrategy(CardHooks, HCCLHooks, DeepSpeedStrategy):
    """Trains with ZeRO, stages 1 to 3, on Gaudi. It takes `gaudi_config` and the arguments of `DeepSpeedStrategy`."""

    strategy_name = "hpu_deepspeed"
    variants: ClassVar[dict[str, dict[str, Any]]] = {
        "hpu_deepspeed_stage_1": {"stage": 1},
        "hpu_deepspeed_stage_2": {"stage": 2},
        "hpu_deepspeed_stage_2_offload": {"stage": 2, "offload_optimizer": True},
        "hpu_deepspeed_stage_3": {"stage": 3},
        "hpu_deepspeed_stage_3_offload": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
        "hpu_deepspeed_stage_3_offload_nvme": {"stage": 3, "remote_device": "nvme"},  # only to say why not
    }
    precision_class = HPUDeepSpeedPrecisionPlugin
    config: dict[str, Any]
    parallelism: ZeRO
    precision_plugin: Any

    def __init__(
        self,
        *args: Any,
        gaudi_config: GaudiConfig | str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **kwargs: Any,
    ) -> None:
        if given := [name for name in _FOR_INFERENCE if name in kwargs]:
            raise MisconfigurationException(
                f"{given} belong to DeepSpeed's inference engine, which this strategy does not start. Call"
                ' `deepspeed.init_inference` in `configure_model` under `strategy="hpu_fast_ddp"`.'
            )
        gaudi_config = resolve(gaudi_config)
        setup.import_for_hpu(gaudi_config)
        super().__init__(*args, gaudi_config=gaudi_config, **kwargs)
        self.parallelism = ZeRO(self.runtime, self.config, self.remote_device)
        self._forward_redirection, self._start_method = _ThroughEngine(), start_method

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the engine, which holds process groups."""
        state = super().__getstate__()
        state.update(_model=self.lightning_module, _optimizers=[], lr_scheduler_configs=[])
        return state

    # Set-up

    @override
    def _load_config(self, config: Any) -> dict[str, Any] | None:
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        return None if config is None else deepspeed_config.read(config)

    @override
    def _format_config(self) -> None:
        assert self.lightning_module is not None
        scaling = {name: getattr(self, name) for name in _FOR_LOSS_SCALING}
        deepspeed_config.reconcile(self.config, self.lightning_module.trainer, scaling)
        deepspeed_config.validate(self.config)

    @override
    def setup_environment(self) -> None:
        self.parallelism.config = self.config  # a script may have replaced it
        self.check_callbacks()
        self.take_card()
        DDPStrategy.setup_environment(self)  # Lightning's DeepSpeed strategy would demand a GPU
        self.announce(self.precision_plugin.precision)

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        self._init_deepspeed_distributed()

    @override
    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        self._init_config_if_needed()
        return self.parallelism.building(self.precision_plugin.dtype)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Buffers that the engine allocates in inference mode could never be trained with.
        _internals.evaluate_without_inference_mode(trainer)
        self.runtime.keep_until_undone(averaging.on_whole_weights(trainer))
        self.runtime.keep_until_undone(summary.without_missing_column(trainer))

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        self.parallelism.forget_training()
        DeepSpeedStrategy.setup_optimizers(self, trainer)  # which leaves them to `init_deepspeed`

    @override
    def init_deepspeed(self) -> None:
        # Lightning's would refuse clipping by value, and in evaluation remove every hook of the model.
        model, precision = self.lightning_module, self.precision_plugin
        assert model is not None
        if self._layer_sync and model.trainer.training:
            self._layer_sync.apply(model)
        model.example_input_array = precision.convert_input(model.example_input_array)
        self.parallelism.prepare(model, precision.dtype)
        if not model.trainer.training:
            self.model = self.parallelism.start_evaluation(model)
            return
        self._initialize_deepspeed_train(model)
        # The Trainer's limit comes through `configure_gradient_clipping`, which may pass it on or not.
        self.parallelism.start_training(self.deepspeed_engine, caller_clips=bool(model.trainer.gradient_clip_val))
        precision.bind(self.parallelism, is_manual=not model.automatic_optimization)
        # Lightning's wrapper inherits from the optimizer's class, so it would run that method on itself.
        wrapper: Any = self._lightning_optimizers[0]
        wrapper.zero_grad = lambda *args, **options: wrapper.optimizer.zero_grad(*args, **options)

    @override
    def _init_optimizers(self) -> Any:
        assert self.lightning_module is not None
        optimizers, schedulers = _internals.new_optimizers(self.lightning_module)
        return self.parallelism.take_optimizer(optimizers, schedulers), schedulers[0] if schedulers else None

    # Steps

    @property
    @override
    def handles_gradient_accumulation(self) -> bool:
        """False, since Lightning counts the batches, and `on_train_batch_start` tells the engine."""
        return False

    @override
    def block_backward_sync(self) -> Any:
        return nullcontext()  # the stage decides when gradients are reduced

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        assert self.lightning_module is not None
        self.parallelism.start_batch(ends_step=_internals.ends_step(self.lightning_module.trainer))

    # Checkpoints

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        """Whether the run resumes, which needs the engine. Mere weights are loaded before it copies them."""
        assert self.lightning_module is not None
        return self.lightning_module.trainer.state.fn == "fit" and not self.load_full_weights

    @property
    @override
    def lightning_restore_optimizer(self) -> bool:
        if self.load_full_weights and self.optimizers:
            rank_zero_warn("With `load_full_weights=True` the optimizer's state is not restored, and starts anew.")
        return False

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        state = super().lightning_module_state_dict()
        state.update(weights.with_partitioned(state, self.lightning_module))
        return state

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        module, frozen = self.lightning_module, not self.exclude_frozen_parameters
        assert module is not None
        self.parallelism.save(module, checkpoint, filepath, self.checkpoint_io, storage_options, frozen=frozen)

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if os.path.isdir(path):
            validate_deepspeed_folder(path)
        if self.restore_checkpoint_after_setup:
            return self.parallelism.resume(path, weights_only)
        return self.parallelism.read(path, weights_only, partial(load_mapped, self.checkpoint_io, path, weights_only))

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        weights.load(self.lightning_module, checkpoint["state_dict"], strict)


class _ThroughEngine(ForwardRedirection):
    """Runs a step within the engine's `forward`.

    Autocast begins inside, since the engine turns off any that it finds. What an evaluation step returns stays out of
    its sight, since stage 3 searches that, and fails on numbers, texts and int keys.
    """

    @override
    def __call__(self, engine: Any, module: Any, step: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        stock, outputs = module.forward, []

        def run_step() -> Any:
            module.forward = stock
            with module.trainer.precision_plugin.forward_context():
                outputs.append(getattr(module, step)(*args, **kwargs))
            return outputs[0] if step == "training_step" else None

        module.forward = run_step
        with without_autocast():
            watched = engine()
        return watched if step == "training_step" else outputs[0]
