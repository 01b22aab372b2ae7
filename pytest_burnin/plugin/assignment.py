"""What the head asks of one worker."""

from __future__ import annotations

from pydantic import BaseModel

from pytest_burnin.results.records import PlannedTest
from pytest_burnin.spec.layer import Length
from pytest_burnin.spec.profile import Profile


class Assignment(BaseModel):
    target: str
    tests: list[PlannedTest]
    profile: Profile
    length: Length
    seed: int
    gpus: list[int] | None = None  # None: all of them
    side_by_side: bool = False  # other workers of this run are on the server's other GPUs
    max_failures: int = 0  # 0: no limit

    # With these the worker collects the same tests as the head.
    pytest_arguments: list[str]
    import_path: list[str]
    files: list[str]
    gate_names: list[str]
