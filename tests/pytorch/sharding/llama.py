"""A small Llama, the ways to split it, and the plain PyTorch loop that it is compared with."""

from contextlib import nullcontext

import torch
from lightning.pytorch import LightningModule
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_hpu._core.parallel import shards

LAYERS, WORDS, ROWS, LIMIT = 2, 40, 2, 0.5
SIZES = {"hidden_size": 16, "intermediate_size": 28, "num_attention_heads": 4, "num_key_value_heads": 2}


def llama(seed=0, **options):
    torch.manual_seed(seed)
    defaults = {"vocab_size": WORDS, "num_hidden_layers": LAYERS, "use_cache": False, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**SIZES | defaults | options))


def split(model, mesh, *, loss=False, sequence=False, shard=False):
    """Split by the model's own plan, and if asked also the vocabulary, the sequence, and over the data dimension."""
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {f"model.{name}": styles[style]() for name, style in model.config.base_model_tp_plan.items()}
    if loss:
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = ColwiseParallel(use_local_output=False)
    parallelize_module(model, mesh["tensor_parallel"], plan)
    for layer in model.model.layers if sequence else ():
        norm = parallelize_module(layer.post_attention_layernorm, mesh["tensor_parallel"], SequenceParallel())
        norm.register_forward_pre_hook(lambda _, x: _scatter(*x, mesh["tensor_parallel"]), prepend=True)
        norm.register_forward_hook(lambda _, __, output: output.redistribute(placements=[Replicate()]))
    for part in [*model.model.layers, model] if shard else ():
        fully_shard(part, mesh=mesh["data_parallel"])
    return model


def _scatter(x, mesh):
    return torch.distributed.tensor.DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)])


def texts(count=16):
    return torch.randint(WORDS, (count, 7), generator=torch.Generator().manual_seed(1))


def loss_of(model, text):
    return F.cross_entropy(model(text[:, :-1]).logits.flatten(0, 1).float(), text[:, 1:].flatten())


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.5, momentum=0.5)


def plainly_trained(rows_per_step, epochs=1, make_optimizer=sgd, **options):
    model = llama(**options)
    optimizer = make_optimizer(model.parameters())
    for text in texts().split(rows_per_step) * epochs:
        loss_of(model, text).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def weights(model):
    return {name: shards.whole(value).cpu() for name, value in model.state_dict().items()}


class Llama(LightningModule):
    def __init__(self, make_model=llama, make_optimizer=sgd, **plan):
        super().__init__()
        self.model, self.make_model, self.make_optimizer, self.plan = None, make_model, make_optimizer, plan
        self.around_loss = loss_parallel if plan.get("loss") else nullcontext

    def configure_model(self):
        if self.model is None:
            model = self.make_model()
            self.model = model if self.device_mesh is None else split(model, self.device_mesh, **self.plan)

    def training_step(self, text):
        with self.around_loss():
            loss = loss_of(self.model, text)
        self.log("loss", loss, sync_dist=True)
        self.log("rows", float(len(text)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return loss

    def backward(self, *args, **kwargs):
        with self.around_loss():
            super().backward(*args, **kwargs)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())
