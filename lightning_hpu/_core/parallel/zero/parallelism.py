"""The order of a step under ZeRO."""

from typing import Any

from typing_extensions import override

from lightning_hpu._core.parallel.ranks import SharingBuffers
from lightning_hpu._core.parallel.zero.config import offload_device
from lightning_hpu._core.runtime import Runtime


class ZeRO(SharingBuffers):
    """Trains through DeepSpeed's engine. `config` is DeepSpeed's."""

    name = "ZeRO"

    def __init__(self, runtime: Runtime, config: dict[str, Any]) -> None:
        super().__init__(runtime)
        self.config = config

    @property
    @override
    def traits(self) -> list[str]:
        traits = [*super().traits, "ZeRO"]
        if self.config.get("zero_optimization", {}).get("stage") == 3:
            traits += ["ZeRO 3", "sharded weights"]
        if "optimizer" in self.config:
            traits.append("ZeRO with a configured optimizer")
        if offload_device(self.config, "optimizer"):
            traits.append("ZeRO with an offloaded optimizer")
        return traits
