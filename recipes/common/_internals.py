"""The private names of Lightning and the model libraries that the recipes use."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def forget_train_loader(trainer: Trainer) -> None:
    """Lightning then builds it again, and restores its position."""
    trainer.fit_loop._combined_loader = None


def is_validation_due(trainer: Any) -> bool:
    """In `on_train_batch_end`: tell whether a validation follows this batch even if the run goes on."""
    should_stop, trainer.should_stop = trainer.should_stop, False
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.should_stop = should_stop
    return bool(is_due)


def stop_after_validation(stopping: Any) -> None:
    """Have `EarlyStopping` judge as each validation ends, and not with the epoch."""
    stopping._check_on_train_epoch_end = False


def spawns_ranks(strategy: Any) -> bool:
    """Tell whether a strategy forks or spawns its ranks for each call, so that this process is none of them."""
    return isinstance(strategy.launcher, _MultiProcessingLauncher)


def keep_unsaved_buffers_local(model: nn.Module) -> None:
    """Spare each step the broadcast of the buffers that no checkpoint holds. In these models they are fixed tables."""
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [
        f"{path}.{name}" for path, module in model.named_modules() for name in module._non_persistent_buffers_set
    ]


def local_shard(parameter: Tensor) -> Tensor:
    """Return what this rank holds of a parameter, under FSDP, ZeRO 3 or neither."""
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return vars(parameter)["ds_tensor"] if hasattr(parameter, "ds_id") else parameter


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """Return a parameter's shape, also once ZeRO 3 has emptied it."""
    return tuple(parameter.ds_shape if hasattr(parameter, "ds_id") else parameter.shape)


def is_stateful(model: Any) -> bool:
    """Say whether a model is marked as recurrent. Transformers 5.27 has no such mark, and names its layers' types."""
    return bool(getattr(model, "_is_stateful", False))


def config_keys(diffusers_class: Any) -> set[str]:
    return set(diffusers_class._get_init_keys(diffusers_class))


def use_experts(config: Any, name: str) -> str:
    """Choose the implementation of experts, and return the earlier one. The public method of 5.0 refuses ours."""
    earlier: str = config._experts_implementation
    config._experts_implementation = name
    return earlier


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def use_attention(config: Any, name: str) -> None:
    """`set_attn_implementation` inspects the model's source, which is too slow for every step."""
    config._attn_implementation = name
