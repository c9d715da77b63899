"""PyTorch's cache of GPU memory: fills its free blocks with poison, and keeps it small."""

from __future__ import annotations

import contextlib
import functools
import gc
from types import SimpleNamespace
from typing import Any

import torch

_MIB = 1 << 20
# Beyond it, memory goes back to the GPU: for the other workers, and since each call fills it.
_MOST_CACHED = 384 * _MIB
_BLOCKS_REMEMBERED = 4096


@functools.lru_cache(_BLOCKS_REMEMBERED)
def _words_at(address: int, size: int) -> Any:
    """A tensor that does not own the block. The allocator's sizes are multiples of 512 bytes."""
    interface = {"shape": (size // 8,), "typestr": "<i8", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def poison(fill: int, in_use: int) -> None:
    """Makes room in both of the allocator's pools for a call on that many bytes, and fills it."""
    room = 64 * _MIB if in_use < 32 * _MIB else 2 * in_use
    # A large case must not run out of memory for this.
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        spare = [torch.empty(n, dtype=torch.uint8, device="cuda") for n in [room, *[_MIB] * 6]]
        del spare
    word = int.from_bytes(bytes([fill] * 8), "little", signed=True)
    for segment in torch.cuda.memory_snapshot():
        # A CUDA graph's private pool holds live data in blocks that count as free.
        if tuple(segment.get("segment_pool_id", (0, 0))) != (0, 0):
            continue
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                _words_at(address, block["size"]).fill_(word)
            address += block["size"]


def trim() -> None:
    # torch.cuda.memory_reserved() would flatten and sort every statistic.
    stats = torch.cuda.memory_stats_as_nested_dict()
    if not stats:
        return
    reserved, allocated = (
        stats[x]["all"]["current"] for x in ("reserved_bytes", "allocated_bytes")
    )
    if reserved > _MOST_CACHED:
        if allocated > _MOST_CACHED // 2:
            gc.collect()
        torch.cuda.empty_cache()
