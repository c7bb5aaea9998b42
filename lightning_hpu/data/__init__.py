"""Static shapes, on any device: each new shape costs a card a compilation."""

from lightning_hpu.data.batch import StaticBatch
from lightning_hpu.data.buckets import LengthBuckets
from lightning_hpu.data.collator import BucketCollator
from lightning_hpu.data.loader import StaticLoader

__all__ = ["BucketCollator", "LengthBuckets", "StaticBatch", "StaticLoader"]
