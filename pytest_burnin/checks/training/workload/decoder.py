"""A small Llama-style decoder that trains to the same bits every time, and text for it to learn."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_burnin.nvidia.cuda import REPEATABLE_CUBLAS
from pytest_burnin.workloads.device import derive_seed
from pytest_burnin.workloads.number_types import NUMBER_TYPES, select_arithmetic


class TrainingData:
    """`data[n]` is batch n, as tokens and targets. It depends only on the seed, rank and n.

    Some tokens are common, which is learnt in a few steps. Every other token follows from the one
    before it, and the second half repeats the first, which takes attention. The rest is chance,
    so the gradients never die away.
    """

    def __init__(self, size: Size, device: torch.device, seed: int, rank: int = 0) -> None:
        self._size, self._device, self._seed, self._rank = size, device, seed, rank
        self._follower = torch.randperm(size.vocabulary, generator=self._generator("followers"))

    def _generator(self, *parts: object) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._seed, "lessons", *parts))

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        size, generator = self._size, self._generator(self._rank, number)
        chance = torch.rand(size.batch, size.context // 4, generator=generator)
        for _ in range(3):  # multiplications round alike on every host, and powers need not
            chance = chance * chance
        drawn = (chance * size.vocabulary).long()
        half = torch.stack((drawn, self._follower.take(drawn)), -1).flatten(1)
        tokens = torch.cat((half, half), 1)
        return tokens.to(self._device), tokens.roll(-1, 1).to(self._device)


# cuDNN's attention has no deterministic backward pass. These have one, when torch is told to.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    vocabulary: int
    context: int
    batch: int  # sequences in one device's step
    bf16: bool = False  # for the matmuls; weights are always fp32

    @property
    def learning_rate(self) -> float:
        """For Adam. Above the cap, a tiny model is chaotic."""
        return min(0.5 / self.width, 0.006)


def size_for(device: torch.device) -> Size:
    """From what the device is, never from a timing, so that like devices do the same work."""
    if device.type != "cuda":
        return Size(32, 2, 2, 64, 16, 8)
    properties = torch.cuda.get_device_properties(device)
    gibibytes, bf16 = properties.total_memory / 2**30, properties.major >= 8
    if gibibytes < 30:
        return Size(1024, 4, 8, 4096, 1024, 8 if gibibytes >= 14 else 2, bf16)
    return Size(2048, 4, 16, 4096, 2048, 16 if gibibytes >= 60 else 8, bf16)


def make_deterministic() -> None:
    """For the whole process, before its first matmul. torch then refuses what cannot repeat."""
    os.environ.update(REPEATABLE_CUBLAS)  # a server that kept its own value could be outvoted
    # As `use_deterministic_algorithms(True)`, which would also import the compiler.
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = False
    select_arithmetic(NUMBER_TYPES["bf16"])


class Attention(nn.Module):
    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.heads = size.heads
        self.qkv = nn.Linear(size.width, 3 * size.width, bias=False, device=device)
        self.out = nn.Linear(size.width, size.width, bias=False, device=device)
        pairs = size.width // size.heads // 2
        rates = 10_000 ** (torch.arange(pairs, device=device) / -pairs)
        angles = torch.outer(torch.arange(size.context, device=device).float(), rates)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        (a, b), cos, sin = x.chunk(2, -1), self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        with sdpa_kernel(_ATTENTION):
            mixed = functional.scaled_dot_product_attention(
                self._rotate(q), self._rotate(k), v, is_causal=True
            )
        out: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        hidden = size.width * 11 // 4
        self.up = nn.Linear(size.width, 2 * hidden, bias=False, device=device)
        self.down = nn.Linear(hidden, size.width, bias=False, device=device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(x).chunk(2, -1)
        out: torch.Tensor = self.down(functional.silu(gate) * value)
        return out


class Layer(nn.Module):
    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(size.width, 1e-5, device=device)
        self.attention = Attention(size, device)
        self.feed_forward_norm = nn.RMSNorm(size.width, 1e-5, device=device)
        self.feed_forward = FeedForward(size, device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        out: torch.Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return out


class Decoder(nn.Module):
    """Tokens to logits. Its first weights follow from the seed and the kind of device."""

    def __init__(self, size: Size, device: torch.device, seed: int) -> None:
        super().__init__()
        self.size = size
        self.embedding = nn.Embedding(size.vocabulary, size.width, device=device)
        self.layers = nn.Sequential(*(Layer(size, device) for _ in range(size.layers)))
        self.norm = nn.RMSNorm(size.width, 1e-5, device=device)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False, device=device)
        generator = torch.Generator(device)
        generator.manual_seed(derive_seed(seed, "decoder"))
        for weight in self.parameters():
            if weight.dim() > 1:
                spread = 1 if weight is self.embedding.weight else 0.5 * weight.shape[1] ** -0.5
                weight.detach().normal_(0, spread, generator=generator)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with contextlib.ExitStack() as stack:
            if self.size.bf16:
                stack.enter_context(torch.autocast(tokens.device.type, torch.bfloat16))
            logits: torch.Tensor = self.head(self.norm(self.layers(self.embedding(tokens))))
        return logits


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Mean cross-entropy. torch lists its own, through NLLLoss, as not deterministic on CUDA."""
    is_target = targets.unsqueeze(-1) == torch.arange(logits.shape[-1], device=logits.device)
    return -(logits.log_softmax(-1, dtype=torch.float32) * is_target).sum(-1).mean()
