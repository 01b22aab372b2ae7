import time

import pytest


def multiply(device, seconds):
    import torch

    matrix, end = torch.randn(1024, 1024, device=device), time.monotonic() + seconds
    while time.monotonic() < end:
        (matrix @ matrix).sum().item()


@pytest.mark.gate("site.memory_temperature", max=85, unit="C")
def test_memory_stays_cool(gpus, gate):
    results = gpus.run(multiply, seconds=3)
    gate.check(results.telemetry.map(lambda seen: seen.highest("memory_temperature")))
