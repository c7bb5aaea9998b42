from .profiler import HPUProfiler

__all__ = ["HPUProfiler"]
