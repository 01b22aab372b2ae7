"""The memory patterns, on a GPU or on the host."""

from __future__ import annotations

from pytest_burnin.checks.memory.declaration import Patterns
from pytest_burnin.diagnosis.measurements.mismatches import BadSweep, BadWord, describe_bad_sweep
from pytest_burnin.results.clock import timestamp
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.hardware.gpu import IDLE
from pytest_burnin.simulation.job import Job, Steps, paced

_CHECKS_IN_A_PASS = {"address": 2, "moving inversions": 9, "walking bits": 16, "random": 2}
_SWEEPS_IN_A_PASS = 58
_FREE_SHARE = 0.99
_HOST_SPEED = 12.0  # GB/s, of one process
_DRAW = 0.6


@paced(seconds=lambda given, _: given["seconds"] + 2 * given["retention"])
def check_memory(
    job: Job, amount: float, seconds: float, retention: float, signature: str = "memory.errors"
) -> Steps[Patterns]:
    def speed() -> float:
        if job.on_the_host:
            return _HOST_SPEED
        return job.gpu.memory_speed * (1 + job.gpu.chance.jitter(0.002))

    free = job.server.available_memory
    if not job.on_the_host:
        free = int(job.gpu.system.memory_mib * 2**20 * _FREE_SHARE)
    covered = int(amount * free if amount <= 1 else min(amount, free)) // 8 * 8

    bad_sweeps: list[BadSweep] = []
    job.phase("patterns")
    for due in job.work(seconds, _DRAW, speed, "GB/s"):
        yield due
        if not bad_sweeps and (words := _bad_words(job)):
            bad_sweeps.append(_bad_sweep(job, words, covered))
            job.fault(signature, describe_bad_sweep(bad_sweeps[0]))
    yield from job.work(2 * retention, IDLE)

    passes = 1 + int(seconds * speed() * 1e9 / (_SWEEPS_IN_A_PASS * covered))
    checks = {name: passes * each for name, each in _CHECKS_IN_A_PASS.items()} | {"retention": 2}
    return {
        "bytes": covered,
        "free_bytes": free,
        "passes": passes,
        "kernels": "simulated",
        "words_checked": {name: count * covered // 8 for name, count in checks.items()},
        "words_wrong": dict.fromkeys(checks, 0) | {s["pattern"]: s["words"] for s in bad_sweeps},
        "bad_sweeps": bad_sweeps,
        "bandwidth": speed(),
    }


def _bad_words(job: Job) -> int:
    if job.on_the_host:  # the first process is on NUMA node 0
        return 0 if job.rank else job.server.count_of("bad_host_memory")
    return job.gpu.count_of("bad_memory")


def _bad_sweep(job: Job, words: int, covered: int) -> BadSweep:
    chance = Chance.of(job.server.host if job.on_the_host else job.gpu.uuid, "bad memory")
    mask = f"{1 << chance.randrange(64):#018x}"
    first = BadWord(
        offset=hex(8 * chance.randrange(covered // 8)),
        expected=f"{0:#018x}",
        actual=mask,
        mask=mask,
    )
    return BadSweep(
        pattern="moving inversions",
        time=timestamp(job.server.clock.time()),
        seed=job.seed,
        words=words,
        bits=mask,
        samples=[first],
    )
