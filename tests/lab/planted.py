"""Faults in the output of the real torch operations, and in the real memory.

Each takes `patch`, which is `setattr` or `monkeypatch.setattr`.
"""

import ctypes
import itertools
import mmap
import os
import signal
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
ELEMENT = (3, 5)


def as_integers(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def mask(bit, tensor):
    return -(1 << bit) if bit == 8 * tensor.element_size() - 1 else 1 << bit


def is_random(a):
    """Known answers are shallow products."""
    return a.shape[1] > 256


def on_products(patch, damage, nth=None, only_random=False):
    """Call `damage(product)` on every product, or on the nth random one alone."""
    count = itertools.count()

    def wrap(real):
        def faulty(a, *args, **kwargs):
            product = real(a, *args, **kwargs)
            if nth is None:
                hit = is_random(a) or not only_random
            else:
                hit = is_random(a) and next(count) == nth
            if hit:
                damage(product)
            return product

        return faulty

    for name in ("mm", "_int_mm", "_scaled_mm"):
        patch(torch, name, wrap(getattr(torch, name)))


def flip(patch, bit=0, nth=None, only_random=False):
    def damage(product):
        as_integers(product)[ELEMENT] ^= mask(bit, product)

    on_products(patch, damage, nth, only_random)


def stuck_bit(patch, bit, value, everywhere=False, only_in=None):
    def damage(product):
        if only_in and product.dtype != getattr(torch, only_in):
            return
        where = (...,) if everywhere else ELEMENT
        if value:
            as_integers(product)[where] |= mask(bit, product)
        else:
            as_integers(product)[where] &= ~mask(bit, product)

    on_products(patch, damage)


def errors_that_cancel(patch, nth=None):
    """+1, -1, -1, +1 in the last place: no row, column or total sum changes."""

    def damage(product):
        corner = as_integers(product)[:2, :2]
        corner += torch.tensor([[1, -1], [-1, 1]], dtype=corner.dtype, device=corner.device)

    on_products(patch, damage, nth)


def nan(patch, nth=None, only_random=False):
    def damage(product):
        product[ELEMENT] = float("nan")

    on_products(patch, damage, nth, only_random)


def lost_write(patch, nth):
    """One product leaves its output as it found it."""
    count, real = itertools.count(), torch.mm
    patch(
        torch,
        "mm",
        lambda a, *args, **kw: (
            kw["out"] if is_random(a) and next(count) == nth else real(a, *args, **kw)
        ),
    )


def crash(patch, nth=5):
    on_products(patch, lambda _: os.kill(os.getpid(), signal.SIGSEGV), nth)


def crash_when(patch, file):
    on_products(patch, lambda _: os.path.exists(file) and os.kill(os.getpid(), signal.SIGSEGV))


def slow_when(patch, file, seconds):
    sleep = time.sleep
    on_products(patch, lambda _: os.path.exists(file) and sleep(seconds), only_random=True)


def starts_late(patch, seconds):
    time.sleep(seconds)


def crash_in(patch, dtype):
    on_products(patch, lambda product: product.dtype == getattr(torch, dtype) and os.abort())


def killed_after_the_last_type(patch):
    from pytest_burnin.workloads.reporter import Reporter

    finished = Reporter.finished
    patch(Reporter, "finished", lambda *args: (finished(*args), os.kill(os.getpid(), 9)))


def hang(patch, nth=5):
    on_products(patch, lambda _: time.sleep(600), nth)


def driver_error(patch, text, nth=5):
    def fail(_):
        raise RuntimeError(text)

    on_products(patch, fail, nth)


def pretend_cuda(patch):
    """Under the stand-in driver, the processor does each GPU's work, and the driver is told."""
    from pytest_burnin.workloads import device

    patch(device, "name_of", lambda _, ordinal: f"cpu:{ordinal}")
    number = os.environ["BURNIN_DEVICE"].removeprefix("GPU-5ca1ab1e-")
    holder, resting = (Path(os.environ["LAB_NVML"], f"{n}.{number}") for n in ("holder", "resting"))
    holder.write_text(str(os.getpid()))
    sleep = time.sleep

    def rest(seconds):
        resting.write_text("1")
        sleep(seconds)
        resting.unlink()

    patch(time, "sleep", rest)


def under_load(patch, files, nth=3, then=None):
    """At the nth product, write these files of the lab, and `then` "hang" or "crash"."""

    def happen(_):
        for path, text in files.items():
            with open(path, "a" if path.endswith("kmsg") else "w") as file:
                file.write(str(text))
        if then:
            time.sleep(600) if then == "hang" else os.kill(os.getpid(), signal.SIGSEGV)

    on_products(patch, happen, nth)


def on_copies(patch, happen):
    """Call `happen(source, target, tensor)` after each copy between the ends of a link.

    An end is "host", or the number of a stand-in GPU.
    """
    from pytest_burnin.workloads import copies

    ends, pinned = {}, copies.host_buffer
    visible = [
        int(uuid.rpartition("-")[2]) for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    ]
    empty, copy = torch.empty, torch.Tensor.copy_

    def allocate(*size, device=None, **kwargs):
        tensor = empty(*size, device=device, **kwargs)
        if getattr(device, "index", None) is not None:
            ends[tensor.data_ptr()] = visible[device.index]
        return tensor

    def allocate_pinned(*arguments):
        tensor = pinned(*arguments)
        ends[tensor.data_ptr()] = "host"
        return tensor

    def copy_(target, source, **kwargs):
        copy(target, source, **kwargs)
        if kwargs.get("non_blocking"):
            happen(ends.get(source.data_ptr()), ends.get(target.data_ptr()), target)
        return target

    patch(torch, "empty", allocate)
    patch(copies, "host_buffer", allocate_pinned)
    patch(torch.Tensor, "copy_", copy_)


def bad_copies(patch, source=None, target=None, delay=None):
    def happen(real_source, real_target, tensor):
        if source in (None, real_source) and target in (None, real_target):
            if delay:
                time.sleep(delay)
            else:
                tensor[9] ^= 1 << 4

    on_copies(patch, happen)


def bad_all_reduce(patch, when):
    """Damage this rank's values "before" or "after" the fourth sum, or "crash" or "hang" in it."""
    count, real = itertools.count(), torch.distributed.all_reduce

    def faulty(tensor, *args):
        hit = when if tensor.dim() and next(count) == 3 else None
        if hit in ("crash", "hang"):
            time.sleep(600) if hit == "hang" else os.kill(os.getpid(), signal.SIGSEGV)
        if hit == "before":
            tensor[ELEMENT] += 1
        real(tensor, *args)
        if hit == "after":
            as_integers(tensor)[ELEMENT] ^= 1

    patch(torch.distributed, "all_reduce", faulty)


def spoil_every_sum(patch):
    real = torch.distributed.all_reduce

    def faulty(tensor, *args, **kwargs):
        if tensor.dim():
            tensor[ELEMENT] += 1
        return real(tensor, *args, **kwargs)

    patch(torch.distributed, "all_reduce", faulty)


def in_turn(patch, marker, faults):
    """Each job gets the next of `faults`, as (name, arguments) or None."""
    with open(marker, "a+") as jobs:
        jobs.write("x")
        fault = [*faults, *[None] * jobs.tell()][jobs.tell() - 1]
    if fault:
        globals()[fault[0]](patch, **fault[1])


def once_in_a_sum(patch, what):
    """The fourth sum is "spoilt", "misread", "stuck", or meets a signal."""
    count, real = itertools.count(), torch.distributed.all_reduce

    def faulty(tensor, *args, **kwargs):
        hit = what if tensor.dim() and next(count) == 3 else ""
        if hit.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, hit))
        if hit == "stuck":
            time.sleep(600)
        if hit == "spoilt":
            tensor[ELEMENT] += 1
        work = real(tensor, *args, **kwargs)
        if hit == "misread":
            as_integers(tensor)[ELEMENT] ^= 1
        return work

    patch(torch.distributed, "all_reduce", faulty)


def without_cuda(patch):
    patch(torch.backends.cuda, "is_built", lambda: False)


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
        file = os.memfd_create("aliased")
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


def in_training(patch, damage, first=1, last=None, product=3, backward=False):
    """`damage(tensor)` spoils that product of each step, or the gradient that it passes back.

    Each layer has four products. Steps count from 1, and go on counting through a replay.
    """
    linear, run_backward = torch.nn.functional.linear, torch.Tensor.backward
    at = {"step": 1, "product": 0}

    def faulty(x, *args):
        hit = at["product"] == product and first <= at["step"] <= (last or at["step"])
        at["product"] += 1
        if hit and backward:
            x = x.view_as(x)
            x.register_hook(lambda gradient: damage(gradient.clone()))
        out = linear(x, *args)
        if hit and not backward:
            damage(out.data)
        return out

    def end_step(loss):
        run_backward(loss)
        at.update(step=at["step"] + 1, product=0)

    patch(torch.nn.functional, "linear", faulty)
    patch(torch.Tensor, "backward", end_step)


def training_noise(patch, size, share=0.01, seed=None, **when):
    """So many of a product's elements are off by `size` of themselves. No seed, no repeat."""

    def damage(tensor):
        generator = torch.Generator()
        generator.seed() if seed is None else generator.manual_seed(seed)
        flat = tensor.view(-1)
        places = torch.randperm(len(flat), generator=generator)[: max(1, int(share * len(flat)))]
        flat[places.to(flat.device)] *= 1 + float(size)
        return tensor

    in_training(patch, damage, **when)


def training_stops(patch, how, **when):
    """It may "hang", "crash", or be "refused" by torch."""

    def stop(tensor):
        if how == "refused":
            tensor.put_(torch.tensor([0]), torch.ones(1))  # it has no deterministic form
        time.sleep(600) if how == "hang" else os.kill(os.getpid(), signal.SIGSEGV)

    in_training(patch, stop, **when)


def killed_after_training(patch):
    from pytest_burnin.workloads.reporter import Reporter

    phase = Reporter.phase
    patch(Reporter, "phase", lambda self, name: phase(self, name) if name else os.abort())


def bad_update(patch, step):
    """The optimizer flips the last bit of one weight, once. Steps count from 1."""
    count, real = itertools.count(1), torch.optim.Adam.step

    def faulty(optimizer, *args):
        real(optimizer, *args)
        if next(count) == step:
            as_integers(optimizer.param_groups[0]["params"][0].data)[ELEMENT] ^= 1

    patch(torch.optim.Adam, "step", faulty)


def wrong_on_one_batch(patch, seed, rank, number):
    """The logits of that rank's batch are far too large, the same way every time."""
    from pytest_burnin.workloads.decoder import Decoder
    from pytest_burnin.workloads.lessons import Lessons

    real = Decoder.forward

    def faulty(model, tokens):
        hit = torch.equal(tokens, Lessons(model.size, tokens.device, seed, rank)[number][0])
        return real(model, tokens) * (1000 if hit else 1)

    patch(Decoder, "forward", faulty)
