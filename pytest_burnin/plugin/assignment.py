"""What the head asks of one worker."""

from __future__ import annotations

from pydantic import BaseModel, Field

from pytest_burnin.launch.messages import Message
from pytest_burnin.results.records import PlannedTest
from pytest_burnin.spec.layer import Length
from pytest_burnin.spec.profile import Profile
from pytest_burnin.targets.watch import History


class Assignment(BaseModel):
    target: str
    tests: list[PlannedTest]
    profile: Profile
    length: Length
    seed: int
    gpus: list[int] | None = None  # None: all of them
    side_by_side: bool = False  # other workers of this run are on the server's other GPUs
    max_failures: int = 0  # 0: no limit
    force_loads: bool = False
    terms: Message = Field(default_factory=dict)  # for its agent

    # From the run's earlier workers.
    history: History = Field(default_factory=History)
    census_failed: bool = False

    # With these the worker collects the same tests as the head.
    pytest_arguments: list[str]
    import_path: list[str]
    files: list[str]
    gate_names: list[str]
