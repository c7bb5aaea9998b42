"""What each kind of parallelism cannot do, with the reason and the remedy.

A parallelism lists its `traits`, and refuses all that stands under them. An entry is named after a switch of
`GaudiConfig`, a class of callbacks or of optimizers, or is one of the constants below.
"""

from lightning_hpu._core.bridge import MODE

LAZY_MODE = "lazy mode"
FP8 = '`precision="fp8"`'
LOCAL_PARAMETERS = "trained parameters that each rank keeps to itself"

_WHOLE_WEIGHTS = 'it needs whole weights. Use `strategy="hpu_deepspeed_stage_2"`'
_NOT_ZERO = 'Use `strategy="hpu_fsdp"` or `"hpu_fast_ddp"`'
_ALL_SHARED = 'it gives all ranks the same weights. Take them off that list, or use `strategy="hpu_fast_ddp"`'
_SHARDED_ALREADY = 'the strategy shards the state already. Use the plain optimizer, or `strategy="hpu_fast_ddp"`'
_OWN_OPTIMIZER = "it needs a PyTorch optimizer, and DeepSpeed has its own"

REFUSALS: dict[str, dict[str, str]] = {
    "several ranks": {
        "BatchSizeFinder": 'Lightning runs it on one card. Find the size under `"hpu_single"`',
    },
    "sharded weights": {
        "ModelPruning": _WHOLE_WEIGHTS,
    },
    "FSDP": {
        "ZeroRedundancyOptimizer": _SHARDED_ALREADY,
        LOCAL_PARAMETERS: _ALL_SHARED,
        LAZY_MODE: (
            f"FSDP needs eager mode. Start with {MODE}=0 or `lightning-hpu run --eager`. Or use"
            ' `strategy="hpu_fast_ddp"`, or the Trainer\'s `"hpu_deepspeed_stage_3"`'
        ),
        "use_hpu_graphs": "graphs need lazy mode and sharded tensors need eager mode, where `torch_compile` serves",
        "use_fused_adam": "the fused kernel takes no sharded tensors",
        "use_fused_clip_norm": "the fused kernel would see the norm of one shard only",
        "LBFGS": 'it needs all weights as one vector. Use `strategy="hpu_fast_ddp"`',
    },
    # In torch 2.9, Adafactor takes the norm of one shard and raises no error.
    "FSDP on several cards": dict.fromkeys(
        ("Adafactor", "Rprop"),
        'it cannot step the shards of weights. Use another optimizer, such as AdamW, or `strategy="hpu_fast_ddp"`',
    ),
    "a mesh": {
        "WeightAveraging": 'it would copy the model after `configure_model` has split it. Use `strategy="hpu_fsdp"`',
    },
    "split layers": {
        FP8: 'its kernels take no split tensors. Use `precision="bf16-mixed"`, or `strategy="hpu_fsdp"`',
        "use_fused_experts": "the fused kernel takes no split tensors",
    },
    "ZeRO": {
        "ZeroRedundancyOptimizer": _SHARDED_ALREADY,
        LOCAL_PARAMETERS: _ALL_SHARED,
        "use_fused_clip_norm": "DeepSpeed clips to `gradient_clip_val` itself",
        "BaseFinetuning": f"ZeRO partitions only what is not frozen at the start. {_NOT_ZERO}",
        "GradientAccumulationScheduler": f"DeepSpeed accumulates a fixed number of batches. {_NOT_ZERO}",
        "LearningRateFinder": f"{_OWN_OPTIMIZER}. {_NOT_ZERO}",
        "StochasticWeightAveraging": f"{_OWN_OPTIMIZER}. {_NOT_ZERO}, or `WeightAveraging`",
    },
    "ZeRO 3": dict.fromkeys(("use_hpu_graphs", "torch_compile"), "stage 3 gathers weights inside every layer"),
    "ZeRO with a configured optimizer": {
        "use_fused_adam": 'DeepSpeed builds the optimizer of its config. To fuse that, set `"torch_adam": false`',
    },
    "ZeRO with an offloaded optimizer": {
        "use_fused_adam": "the offloaded optimizer steps on the host",
    },
}
