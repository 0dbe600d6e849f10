"""Large blocks on the host, in huge pages.

PyTorch's allocator gives a tape fresh small pages in every step. Their faults are slow, and so are the misses of the
TLB in a kernel's strided reads.
"""

import contextlib
import ctypes
import mmap
import weakref

import torch

CPU = torch.device("cpu")
HUGE_PAGE = 2 << 20
SMALLEST_BLOCK = 16 * HUGE_PAGE  # below which malloc recycles memory well


class HostBlocks:
    """Tensors of bytes. The memory of one that is freed serves the next, if it is large enough."""

    def __init__(self) -> None:
        self._spare: list[mmap.mmap] = []

    def take(self, size: int) -> torch.Tensor:
        if size < SMALLEST_BLOCK:
            return torch.empty(size, dtype=torch.uint8, device=CPU)
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < size:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # on a system without them
                block.madvise(mmap.MADV_HUGEPAGE)
        view = (ctypes.c_char * size).from_buffer(block)
        weakref.finalize(view, self._spare.__setitem__, slice(None), [block]).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)
