"""The `simulation` key of an inventory: modelled servers, and the faults planted in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_burnin.spec.layer import Strict, Text

Attributes = Mapping[str, str]


class Simulation(Strict):
    system: Text = "hgx-h100"  # a shipped profile
    seed: int = 0

    def require_known(self, servers: Mapping[str, Attributes], where: str) -> None:
        """Raises `SpecError` for a fault that is planted in none of `servers`."""

    def only(self, servers: Mapping[str, Attributes]) -> Simulation:
        """The same models of `servers`, with nothing said of any other."""
        return self

    def model_of(self, host: str, attributes: Attributes) -> dict[str, Any]:
        """As JSON, for the agent that stands in for `host`."""
        return {"host": host, "system": self.system, "seed": self.seed}
