"""DeepSpeed's ZeRO on Gaudi, through DeepSpeed's own HPU back end."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import nn
from typing_extensions import override

from lightning_hpu._core.checkpoints import PathLike
from lightning_hpu._core.parallel import folders as checkpoints
from lightning_hpu._core.parallel import shards
from lightning_hpu._core.parallel.zero import config as deepspeed_config
from lightning_hpu._core.parallel.zero import setup as deepspeed_setup
from lightning_hpu._core.parallel.zero import weights as deepspeed_weights
from lightning_hpu._core.parallel.zero.edits import Edits
from lightning_hpu._core.parallel.zero.gradients import WholeGradients
from lightning_hpu._core.parallel.zero.guard import PartitionGuard
from lightning_hpu._core.parallel.zero.parallelism import ZeRO
from lightning_hpu._core.parallel.zero.pretrained import transformers_aware
from lightning_hpu._core.patching import replaced
from lightning_hpu._core.precision import around_fp8
from lightning_hpu.config import GaudiConfig

from .. import _internals
from .._internals import averaging
from .._lightning import (
    DDPStrategy,
    DeepSpeedStrategy,
    ForwardRedirection,
    MisconfigurationException,
    Trainer,
    format_precision_config,
    load_mapped,
    rank_zero_warn,
    validate_deepspeed_folder,
)
from ..plugins import HPUDeepSpeedPrecisionPlugin
from .card_hooks import CardHooks
from .rank_hooks import HCCLHooks

_FOR_INFERENCE = ("tensor_parallel", "dtype", "replace_with_kernel_inject", "enable_cuda_graph", "injection_policy")


class HPUDeepSpeedStrategy(CardHooks, HCCLHooks, DeepSpeedStrategy):
    """ZeRO stages 1 to 3 on Gaudi. It takes `gaudi_config` and the arguments of `DeepSpeedStrategy`."""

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
        deepspeed_setup.import_for_hpu()
        super().__init__(*args, gaudi_config=gaudi_config, **kwargs)
        self.parallelism = ZeRO(self.runtime, self.config)
        self._wrapper: Any = None
        self._forward_redirection, self._start_method = _ThroughEngine(), start_method
        if "nvme" in (self.remote_device, self._offload("optimizer"), self._offload("param")):
            raise MisconfigurationException('DeepSpeed has no NVMe offload on Gaudi. Offload to "cpu" instead.')
        self._trained: Any = None  # the last engine with an optimizer, which writes the checkpoints
        self._edits: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the engine, which holds process groups."""
        state = super().__getstate__()
        state.update(
            _model=self.lightning_module,
            _wrapper=None,
            _trained=None,
            _edits=None,
            _optimizers=[],
            lr_scheduler_configs=[],
        )
        return state

    def _offload(self, what: str) -> str | None:
        return deepspeed_config.offload_device(self.config, what)

    # Set-up

    @override
    def _load_config(self, config: Any) -> dict[str, Any] | None:
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        return None if config is None else deepspeed_config.read(config)

    @override
    def _format_config(self) -> None:
        assert self.lightning_module is not None
        deepspeed_config.reconcile(self.config, self.lightning_module.trainer)
        scaling = ("loss_scale", "loss_scale_window", "min_loss_scale", "initial_scale_power", "hysteresis")
        precision = around_fp8(self.precision_plugin.precision)
        format_precision_config(self.config, precision, *(getattr(self, s) for s in scaling))
        deepspeed_config.validate(self.config)

    @override
    def setup_environment(self) -> None:
        self.check_callbacks()
        self.take_card()
        DDPStrategy.setup_environment(self)  # Lightning's DeepSpeed strategy would demand a GPU
        self.announce(self.precision_plugin.precision)

    @override
    def setup_distributed(self) -> None:
        super().setup_distributed()
        self._init_deepspeed_distributed()

    @contextmanager
    @override
    def model_sharded_context(self) -> Iterator[None]:
        transformers = transformers_aware(self.config) if self.zero_stage_3 else nullcontext()
        with super().model_sharded_context(), transformers:
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Buffers that the engine allocates in inference mode could never be trained with.
        _internals.evaluate_without_inference_mode(trainer)
        self.runtime.keep_until_undone(averaging.on_whole_weights(trainer))
        if self.zero_stage_3:
            shards.accept_whole_weights(trainer.lightning_module)
            self.runtime.keep_until_undone(PartitionGuard(trainer.lightning_module))

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        self._trained = self._edits = None
        DeepSpeedStrategy.setup_optimizers(self, trainer)

    @override
    def init_deepspeed(self) -> None:
        model = self.lightning_module
        assert model is not None
        if self._layer_sync and model.trainer.training:
            self._layer_sync.apply(model)
        assert isinstance(self.precision_plugin, HPUDeepSpeedPrecisionPlugin)
        deepspeed_setup.cast(model, self.precision_plugin.dtype)
        model.example_input_array = self.precision_plugin.convert_input(model.example_input_array)
        if self.zero_stage_3:
            deepspeed_setup.partition(model, self.config, self.remote_device)
        self.model_to_device()
        self._wrapper = self.parallelism.wrap(model)
        # Not through Lightning's method, which refuses clipping by value and warns that the hook for it has no effect.
        if model.trainer.training:
            self._initialize_deepspeed_train(model)
        else:
            self._initialize_deepspeed_inference(model)

    @override
    def _init_optimizers(self) -> Any:
        assert self.lightning_module is not None
        optimizers, schedulers = _internals.new_optimizers(self.lightning_module)
        is_zero = bool(self.config.get("zero_optimization", {}).get("stage"))
        deepspeed_setup.check_optimizers(optimizers, schedulers, is_zero=is_zero)
        self.runtime.check_optimizers(optimizers)
        self.runtime.fuse(optimizers[0])
        return optimizers[0], schedulers[0] if schedulers else None

    @override
    def _initialize_deepspeed_train(self, model: Any) -> None:
        super()._initialize_deepspeed_train(model)
        self._trained = engine = self.deepspeed_engine
        self._edits = Edits(engine)
        # The Trainer's limit comes through `configure_gradient_clipping`, which may pass it on or not.
        gradients = WholeGradients(engine, 0 if model.trainer.gradient_clip_val else engine.gradient_clipping())
        precision: Any = self.precision_plugin
        precision.gradient_access, precision.is_manual = gradients, not model.automatic_optimization

        def step(stock: Callable[..., None], **options: Any) -> None:
            gradients.before_step()
            with self._edits.around_step():
                stock(**options)

        self.runtime.keep_until_undone(replaced(engine, "step", step))
        self.runtime.keep_until_undone(replaced(engine.optimizer, "zero_grad", gradients.zero_grad))
        # Lightning's wrapper inherits from the optimizer's class, so it would run that method on itself.
        wrapper: Any = self._lightning_optimizers[0]
        wrapper.zero_grad = lambda *args, **options: engine.optimizer.zero_grad(*args, **options)
        engine.optimizer.defaults = engine.basic_optimizer.defaults  # for `LearningRateMonitor`

    @override
    def _initialize_deepspeed_inference(self, model: nn.Module) -> None:
        """Only stage 3 needs an engine here. Lightning's would remove every hook of the model, also the user's."""
        import deepspeed

        if self.zero_stage_3:
            config = {key: value for key, value in self.config.items() if key not in ("optimizer", "scheduler")}
            self.model = deepspeed.initialize(Namespace(device_rank=0), model, config=config)[0]

    # Steps

    @property
    @override
    def handles_gradient_accumulation(self) -> bool:
        """Lightning counts the batches. The engine's count would run on across epochs, and restart on resuming."""
        return False

    @override
    def block_backward_sync(self) -> Any:
        return nullcontext()  # the stage decides when gradients are reduced

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._trained.set_gradient_accumulation_boundary(_internals.ends_step(self._trained.trainer))

    @override
    def teardown(self) -> None:
        if self.model is not self.lightning_module:
            self.deepspeed_engine.empty_partition_cache()
            self.deepspeed_engine.destroy()  # or its hooks would fire beside those of the next engine
            if self.model is self._trained:
                self._edits.release()
        super().teardown()

    # Checkpoints

    @property
    @override
    def restore_checkpoint_after_setup(self) -> bool:
        """Only resuming needs the engine. Mere weights are loaded before it copies them."""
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
        state.update(deepspeed_weights.with_partitioned(state, self.lightning_module))
        return state

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        module = self.lightning_module
        assert module is not None
        checkpoint["state_dict"].update(deepspeed_weights.with_partitioned(checkpoint["state_dict"], module))
        if not checkpoint.get("optimizer_states") or getattr(self._trained, "module", None) is not module:
            checkpoint.pop("optimizer_states", None)
            checkpoints.save_whole(self.checkpoint_io, checkpoint, filepath, storage_options)
            return
        self._edits.take()
        with checkpoints.new_folder(filepath, storage_options, marker=deepspeed_weights.MARKER) as folder:
            deepspeed_weights.write(self._trained, checkpoint, folder, exclude_frozen=self.exclude_frozen_parameters)

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        is_resuming = self.restore_checkpoint_after_setup
        if not is_resuming:
            self._trained = None
            if not os.path.isdir(path):
                return load_mapped(self.checkpoint_io, path, weights_only)
        if os.path.isfile(path):
            raise MisconfigurationException(
                f"{path} is a single file, but DeepSpeed resumes from the folder that it wrote. To take the weights"
                " and the progress from it and restart the optimizer, pass `load_full_weights=True` to the strategy."
            )
        validate_deepspeed_folder(path)
        checkpoints.refuse_if_weights_only(path, weights_only)
        if is_resuming:
            return deepspeed_weights.resume(self._trained, Path(path))
        return deepspeed_weights.read(Path(path), lazily=True)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        deepspeed_weights.load(self.lightning_module, checkpoint["state_dict"], strict)


class _ThroughEngine(ForwardRedirection):
    """Keeps what evaluation steps return from stage 3, which searches it and fails on numbers, texts and int keys."""

    @override
    def __call__(self, engine: Any, module: Any, step: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if step == "training_step":
            return super().__call__(engine, module, step, *args, **kwargs)
        stock, outputs = module.forward, []

        def run_step() -> None:
            module.forward = stock
            outputs.append(getattr(module, step)(*args, **kwargs))

        module.forward = run_step
        engine()
        return outputs[0]
