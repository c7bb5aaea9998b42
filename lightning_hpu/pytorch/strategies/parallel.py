"""lightning-habana's name for DDP."""

from .ddp import HPUDDPStrategy


class HPUParallelStrategy(HPUDDPStrategy):
    """The older name of `HPUDDPStrategy`."""

    strategy_name = "hpu_parallel"
