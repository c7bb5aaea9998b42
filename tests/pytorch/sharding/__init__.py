# The engines import these on first use, which would take seconds in every forked rank.
import torch._inductor.compile_fx
import torch.distributed._composable
import torch.distributed.checkpoint  # noqa: F401
