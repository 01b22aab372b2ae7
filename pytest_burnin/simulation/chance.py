"""Seeded randomness."""

from __future__ import annotations

import random


class Chance(random.Random):
    @classmethod
    def of(cls, *names: object) -> Chance:
        return cls("/".join(map(str, names)))

    def spread(self, deviation: float) -> float:
        return self.gauss(0, deviation)

    def jitter(self, most: float) -> float:
        return most * (2 * self.random() - 1)
