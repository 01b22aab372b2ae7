import pytest


def misplaced_after_sorting(device, seed, count):
    import torch

    torch.manual_seed(seed)
    shuffled = torch.randperm(count, device=device)
    return int((shuffled.sort().values != torch.arange(count, device=device)).sum())


@pytest.mark.gate("sorting.misplaced", max=0, unit="elements")
def test_sorting(gpus, gate):
    gate.check(gpus.run(misplaced_after_sorting, count=1_000_000, timeout=120))
