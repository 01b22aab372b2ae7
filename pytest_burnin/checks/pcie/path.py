"""What the PCIe hops from a GPU to the processor are built for, which a profile cannot know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# GB/s of one lane in one direction, after its encoding.
_LANE_SPEEDS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.877}
# Azure's floor for Gen4 x16 is 21 of 31.5 GB/s. Healthy links give 80% to 90%.
_FLOOR_SHARE = 2 / 3

End = Mapping[str, Any]  # of a link: address, max_width, max_generation, width and generation


class Link(NamedTuple):
    generation: int
    width: int

    def __str__(self) -> str:
        return f"Gen{self.generation} x{self.width}"

    @property
    def speed(self) -> float:
        return _LANE_SPEEDS[self.generation] * self.width

    @property
    def floor(self) -> float:
        return round(_FLOOR_SHARE * self.speed, 1)


def _built_for(ends: Sequence[End]) -> Link | None:
    known = [end for end in ends if end["max_width"] and end["max_generation"]]
    if not known:
        return None
    return Link(min(e["max_generation"] for e in known), min(e["max_width"] for e in known))


class PciePath:
    """Only maxima lower a floor. What a link has trained to is what is being judged."""

    def __init__(self, ends: Sequence[End], part_is_known: bool) -> None:
        """`ends` go from the GPU up, two for each link.

        Where the profile knows the part, the GPU's word on its own maximum excuses nothing.
        """
        self._above = ends[2:]
        self.shows_its_slot = bool(_built_for(ends[1:2]))
        self._own = _built_for(ends[part_is_known:2])
        upper = (_built_for(ends[first : first + 2]) for first in range(2, len(ends), 2))
        # Copies go no faster than the card's generation, which has a gate of its own.
        card = _built_for(ends[:2])
        first = self._own and card and Link(card.generation, self._own.width)
        self._hops = [link for link in (first, *upper) if link]

    def own_link(self, generation: float, width: float) -> Link | None:
        """None if the link ran above it: a hypervisor makes its ports up."""
        own = self._own
        return own if own and generation <= own.generation and width <= own.width else None

    def slowest_hop(self, copy_speed: float) -> Link | None:
        """One that the copies outran is a hypervisor's invention."""
        crossed = (hop for hop in self._hops if copy_speed <= hop.speed)
        return min(crossed, key=lambda hop: hop.speed, default=None)

    @property
    def degraded_uplink(self) -> str | None:
        for lower, upper in zip(self._above[::2], self._above[1::2], strict=False):
            built = _built_for([lower, upper])
            if built and lower["generation"] and lower["width"]:
                trained = Link(lower["generation"], lower["width"])
                if trained.speed < built.speed:
                    return (
                        f"the PCIe switch {lower['address']} above it has trained its uplink to "
                        f"{trained}, and is built for {built}"
                    )
        return None
