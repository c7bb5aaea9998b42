from lightning_hpu.emulator.runtime import core

from ._utils import Device, _acquire

__all__ = [
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
]


def memory_stats(device: Device = None) -> dict[str, int]:
    _acquire(device)
    stats = core.statistics()
    active = stats["allocations"] - stats["frees"]
    return {
        "Limit": stats["limit"],
        "InUse": stats["in_use"],
        "MaxInUse": stats["peak"],
        "NumAllocs": stats["allocations"],
        "NumFrees": stats["frees"],
        "ActiveAllocs": active,
        "MaxAllocSize": stats["largest"],
        "TotalSystemAllocs": stats["allocations"],
        "TotalSystemFrees": stats["frees"],
        "TotalActiveAllocs": active,
    }


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["InUse"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["MaxInUse"]


def memory_reserved(device: Device = None) -> int:
    """The bridge reserves the whole card."""
    return memory_stats(device)["Limit"]


max_memory_reserved = memory_cached = max_memory_cached = memory_reserved


def mem_get_info(device: Device = None) -> tuple[int, int]:
    stats = memory_stats(device)
    return stats["Limit"] - stats["InUse"], stats["Limit"]


def reset_peak_memory_stats(device: Device = None) -> None:
    _acquire(device)
    core.reset_peak()
