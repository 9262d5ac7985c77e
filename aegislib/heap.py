"""One nudge to the C allocator, which loops over tensors of a few MB need on Linux."""

from functools import cache

import torch


@cache
def reuse_freed_blocks() -> None:
    """glibc hands freed blocks back to the system, and faults them in again on the next step, until it has seen
    a larger one freed. Freeing this one, untouched, saves up to a third of a PGD step or a generation."""
    torch.empty(31 << 20, dtype=torch.uint8)
