"""Matmuls that are exact in any order of summation, and their proof on the host.

A known answer comes with a twin whose result is its bitwise complement. Between them they drive
every bit of every output element to both 0 and 1, so no stuck bit can hide.

For a float output with P bits of precision, each element is `3 * 2**(P-2) + s`, where `s` sums
random integer terms whose magnitudes total less than `2**(P-2)`. Every partial sum fits in P bits,
and every result has the same exponent until rows and columns are scaled by signed powers of two.
The twin computes `3 * 2**(P-2) - 1 - s`, with the signs and the scales mirrored.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_burnin.workloads.bits import Bits
from pytest_burnin.workloads.number_types import NumberType

Integers = NDArray[np.int64]

_PROOF_VECTORS = 3
_PROOF_ROWS_AT_ONCE = 64
_MOST_TERMS_IN_INTEGERS = 2**30


def output_types(number_type: NumberType, device: torch.device) -> list[torch.dtype]:
    """The load's own output type, then a wider one if there is one.

    A 16-bit result leaves room only for tiny operands, which idle most of the multiplier.
    """
    if device.type == "cuda":
        if number_type.name == "fp8":  # Hopper and Ada accumulate fp8 in 13 bits: fp32 is too wide
            return [number_type.output, torch.float16]
        if number_type.name in ("fp16", "bf16") and hasattr(torch.ops.aten.mm, "dtype_out"):
            return [number_type.output, torch.float32]
    return [number_type.output]


def _precision(dtype: torch.dtype) -> int:
    return 1 - int(math.log2(torch.finfo(dtype).eps))


@dataclass(frozen=True)
class _Factor:
    """One operand: integers, with a sign and a power of two for each row."""

    integers: Integers
    negative: Integers
    exponents: Integers

    def tensor(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        scales = np.ldexp(1.0 - 2 * self.negative, self.exponents)
        return torch.from_numpy(self.integers * scales[:, None]).to(dtype).to(device)


class KnownAnswer:
    def __init__(self, number_type: NumberType, output: torch.dtype, side: int, seed: int) -> None:
        self.output = output
        self._operand = number_type.operand
        self._random = np.random.default_rng(seed)
        self._precision = _precision(output) if output.is_floating_point else 0
        a, twin_a, b = self._integers(number_type, side)

        spread = number_type.exponent_spread
        row_shift, column_shift = self._random.integers(-spread, spread + 1, (2, side))
        signs = 2 if self._precision else 1
        row_negative, column_negative = self._random.integers(0, signs, (2, side))
        # Centred on 2**0, where exponents e and 1 - e are each other's complement.
        fraction_bits = max(self._precision - 1, 0)
        row_base = -(fraction_bits // 2)
        column_base = -fraction_bits - row_base
        self._a = _Factor(a, row_negative, row_base + row_shift)
        self._b = _Factor(b, column_negative, column_base + column_shift)
        if self._precision:
            self._twin_a = _Factor(twin_a, 1 - row_negative, row_base - row_shift)
            self._twin_b = _Factor(b, column_negative, column_base - column_shift + 1)
        else:
            self._twin_a = _Factor(twin_a, row_negative, row_shift)
            self._twin_b = self._b

    def _integers(self, number_type: NumberType, side: int) -> tuple[Integers, Integers, Integers]:
        precision = self._precision
        if precision:
            depth = 128 if precision > 11 else 32 if self.output == torch.float16 else 64
            term_bits = precision - 2 - int(math.log2(depth))
            widest = min(term_bits, number_type.operand_bits)
            # Each term shares its bits out differently, so both operands get wide values.
            a_bits = self._random.integers(term_bits - widest, widest + 1, depth)
            a_limit, b_limit = 2**a_bits, 2 ** (term_bits - a_bits)
        else:
            depth = 256
            a_limit = b_limit = np.full(depth, 2**number_type.operand_bits - 1)
        a = self._random.integers(-a_limit, a_limit + 1, (side, depth))
        b = self._random.integers(-b_limit, b_limit + 1, (side, depth))
        twin_a = -a

        minus_one, offset = self._random.choice(depth, 2, replace=False)
        a[:, minus_one], twin_a[:, minus_one], b[:, minus_one] = 0, -1, 1
        if precision:
            half = (precision - 2) // 2
            a[:, offset] = twin_a[:, offset] = 3 * 2**half
            b[:, offset] = 2 ** (precision - 2 - half)
        return a, twin_a, b

    def operands(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return self._a.tensor(self._operand, device), self._b.tensor(self._operand, device)

    def twin_operands(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Their product is the bitwise complement of the product of `operands`."""
        a, b = self._twin_a, self._twin_b
        return a.tensor(self._operand, device), b.tensor(self._operand, device)

    def correct(self, product: Bits) -> Bits:
        """The right answer: `product` itself if it is proven, else a copy with its rows fixed."""
        wrong_rows = self._unproven_rows(product)
        if not len(wrong_rows):
            return product
        a, b = self._a.integers[wrong_rows], self._b.integers
        if len(a) * b.size <= _MOST_TERMS_IN_INTEGERS:
            sums = a @ b.T
        else:  # far faster, and as exact: no sum has more than 53 bits
            sums = (a.astype(np.float64) @ b.T.astype(np.float64)).astype(np.int64)
        fixed = product.copy()
        fixed[wrong_rows] = self._encode(sums, wrong_rows, product.dtype)
        return fixed

    def _unproven_rows(self, product: Bits) -> NDArray[np.intp]:
        """Freivalds' test, modulo 2**64: `C @ r` must equal `A @ (B.T @ r)` for random `r`."""
        side = len(product)
        # Odd entries, so that a lone error never vanishes in the modulus.
        vectors = self._random.integers(-(2**63), 2**63, (_PROOF_VECTORS, side)) | 1
        expected = self._a.integers @ (vectors @ self._b.integers).T
        wrong = np.zeros(side, dtype=bool)
        for start in range(0, side, _PROOF_ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _PROOF_ROWS_AT_ONCE, side))
            bits = product[rows]
            if self._precision:
                leading_one = 1 << (self._precision - 1)
                high_bits = self._sign_and_exponent(rows, bits.dtype)
                wrong[rows] |= (bits >> (self._precision - 1) != high_bits).any(axis=1)
                sums = (bits & (leading_one - 1) | leading_one).astype(np.int64)
            else:
                sums = bits.view(np.int32).astype(np.int64)
            wrong[rows] |= (np.einsum("ij,vj->iv", sums, vectors) != expected[rows]).any(axis=1)
        return np.flatnonzero(wrong)

    def _sign_and_exponent(self, rows: NDArray[np.intp], dtype: np.dtype[np.generic]) -> Bits:
        exponent_bits = 8 * dtype.itemsize - self._precision
        bias = 2 ** (exponent_bits - 1) - 1
        a, b = self._a, self._b
        of_row = (a.negative << exponent_bits) + a.exponents + bias + self._precision - 1
        of_column = (b.negative << exponent_bits) + b.exponents
        # Two minus signs carry out of the top bit, which the mask drops.
        both = of_row[rows, None].astype(np.int16) + of_column.astype(np.int16)
        high_bits: Bits = (both & (2 ** (exponent_bits + 1) - 1)).view(np.uint16)
        return high_bits

    def _encode(self, sums: Integers, rows: NDArray[np.intp], dtype: np.dtype[np.generic]) -> Bits:
        if self._precision:
            high_bits = self._sign_and_exponent(rows, dtype).astype(np.int64)
            fraction_bits = self._precision - 1
            sums = high_bits << fraction_bits | sums - (1 << fraction_bits)
        encoded: Bits = sums.astype(dtype)
        return encoded
