"""Seeded randomness."""

from __future__ import annotations

import random

_MOST_DEVIATIONS = 2.5


class Chance(random.Random):
    @classmethod
    def of(cls, *names: object) -> Chance:
        return cls("/".join(map(str, names)))

    def spread(self, deviation: float) -> float:
        """Normal, without the tails: a part out there would be a fault that nobody planted."""
        while abs(drawn := self.gauss(0, 1)) > _MOST_DEVIATIONS:
            pass
        return drawn * deviation

    def jitter(self, most: float) -> float:
        return most * (2 * self.random() - 1)
