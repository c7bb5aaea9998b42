"""Loads the C++ core. `core` holds the operators that steer it."""

from typing import Any

import torch

from lightning_hpu.emulator import cards
from lightning_hpu.emulator.build import core_library

torch.ops.load_library(str(core_library()))
core: Any = torch.ops.hpu_emulator

_callbacks = torch.library.Library("hpu_emulator", "IMPL")
_callbacks.impl("acquire_card", cards.acquire, "CPU")

# Autograd makes its device threads at the first backward pass, which may lie before the card existed.
torch.autograd.set_multithreading_enabled(False)
