"""What the bridge takes its variables to be. The vendor generates this module from `scripts/env_flags.yaml`."""

from lightning_hpu.emulator.runtime import core


def get_pt_hpu_force_tanh_for_gelu() -> bool:
    return bool(core.forces_tanh())
