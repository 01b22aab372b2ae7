"""Faults in the real memory under test."""

import ctypes
import itertools
import mmap
import os

import torch
from planted import mask
from torch.utils._python_dispatch import TorchDispatchMode


def on_tested_memory(patch, replace):
    """Call `replace(chunk, number)` on each chunk of the memory under test."""
    empty, count = torch.empty, itertools.count()

    def allocate(*size, **kwargs):
        chunk = empty(*size, **kwargs)
        tested = chunk.dtype == torch.int64 and chunk.nbytes >= 2**21
        return replace(chunk, next(count)) if tested else chunk

    patch(torch, "empty", allocate)


def aliased_page(patch, page=1, alias_of=100):
    """Two addresses of the first chunk are really one page of memory."""

    def remap(chunk, number):
        if number:
            return chunk
        file = ctypes.CDLL(None).memfd_create(b"aliased", 0)  # not every Python has it
        os.ftruncate(file, chunk.nbytes)
        words = torch.frombuffer(mmap.mmap(file, chunk.nbytes), dtype=torch.int64)
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        address, map_fixed = words.data_ptr() + page * mmap.PAGESIZE, 0x10
        mapped = libc.mmap(
            ctypes.c_void_p(address),
            ctypes.c_size_t(mmap.PAGESIZE),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | map_fixed,
            file,
            ctypes.c_long(alias_of * mmap.PAGESIZE),
        )
        assert mapped == address
        return words

    on_tested_memory(patch, remap)


def aliased_chunk(patch):
    """The second chunk is the first one again."""
    chunks = []

    def reuse(chunk, number):
        chunks.append(chunk)
        return chunks[0] if number == 1 else chunk

    on_tested_memory(patch, reuse)


class StuckCell(TorchDispatchMode):
    """Holds one bit of one word of the first chunk, whatever torch writes there."""

    def __init__(self, patch, word, bit, value):
        super().__init__()
        self.cell, self.bit, self.value = None, bit, value

        def remember(chunk, number):
            if not number:
                self.cell = chunk[word : word + 1]
            return chunk

        on_tested_memory(patch, remember)

    def hold(self):
        if self.cell is not None:
            bit = mask(self.bit, self.cell)
            self.cell.bitwise_or_(bit) if self.value else self.cell.bitwise_and_(~bit)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.hold()
        return result


def stuck_cell(patch, word, bit, value):
    StuckCell(patch, word, bit, value).__enter__()
