"""NVIDIA's own diagnostic, whose output vendors want with an RMA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_burnin.diagnosis.server_problems import Facts, Problem
from pytest_burnin.nvidia.dcgm_findings import diagnose_dcgm
from pytest_burnin.nvidia.dcgm_output import DcgmDiag, listed_gpus
from pytest_burnin.nvidia.settings import no_host_engine
from pytest_burnin.results.faults import CannotJudge, Fault, Finding
from pytest_burnin.results.records import Reading
from pytest_burnin.spec.profile import Profile
from pytest_burnin.targets.gpu_snapshot import IdleSnapshot
from pytest_burnin.targets.gpus import Gpu, Gpus, share_a_board
from pytest_burnin.targets.server import CommandResult, Server

_NOT_RUN = ("dcgm.not_run", "output.incomplete")


def host_engine_problems(found: Facts, profile: Profile, _: object) -> Iterator[Problem]:
    gate, complaint = profile.gates.get("dcgm.diag"), found["survey"]["dcgm_complaint"]
    if gate and gate.is_judged and complaint is not None:
        yield Problem("dcgm.not_run", no_host_engine(complaint), ("dcgm.diag",))


def prepare_diagnostic(server: Server, gpus: Gpus) -> Diagnostic:
    """Find the GPUs that nobody else is using, as DCGM numbers them."""
    readings = IdleSnapshot(gpus).other_users()
    if not (fit := {gpu.uuid: gpu for gpu in readings.without_faults()}):
        raise Fault.of([f for r in readings.values() if isinstance(r, Fault) for f in r.findings])
    listing = server.run("dcgmi", "discovery", "-l", check=False)
    if listing.returncode:
        problem = no_host_engine(listing.stdout + listing.stderr)
        raise CannotJudge(f"{server}: {problem}", signature="dcgm.not_run", parts=[server.name])
    listed = listed_gpus(listing.stdout)
    by_id = {number: fit[uuid] for number, uuid in listed.items() if uuid in fit}
    if unlisted := [gpu.name for gpu in fit.values() if gpu not in by_id.values()]:
        raise CannotJudge(f"DCGM does not list {', '.join(unlisted)}", signature="dcgm.not_run")
    return Diagnostic(by_id, gpus, readings)


@dataclass(frozen=True)
class Diagnostic:
    by_id: dict[int, Gpu]
    _gpus: Gpus
    _readings: dict[Any, Any]  # a fault for each GPU that is left out

    def failed_tests(self, ran: CommandResult, note: Callable[..., None]) -> dict[Any, Any]:
        """By GPU, from the output of `dcgmi diag -j`. Failures of no GPU are under None."""
        access, by_id = self._gpus.access, self.by_id
        IdleSnapshot(self._gpus, history_as="run")
        output = DcgmDiag()
        for line in f"{ran.stdout}\n{ran.stderr}".splitlines():
            output.feed(line)
        output.close()
        found: dict[Any, list[Finding]] = defaultdict(list)
        diagnosis = diagnose_dcgm(output, share_a_board(access))
        note(*(f"in DCGM's numbering, {line}" for line in diagnosis.notes))
        for finding, words in zip(diagnosis.findings, diagnosis.words, strict=True):
            gpu = next((g for n, g in by_id.items() for p in finding.parts if p.index == n), None)
            found[gpu].append(replace(finding, message=words) if gpu else finding)
        if ran.returncode and not found:
            problem = f"dcgmi exited with status {ran.returncode}, but named no failed test"
            found[None].append(Finding("error", "dcgm.not_run", problem))
        of_hardware = access.durations.dcgm_level > 1
        for number, gpu in by_id.items() if None not in found else ():
            if gpu not in found and not output.passed_a_test(number, of_hardware=of_hardware):
                found[gpu].append(Finding("error", "dcgm.not_run", "DCGM skipped its tests"))
        return self._readings | {part: _judged(part, each) for part, each in found.items()}


def _judged(gpu: Gpu | None, findings: list[Finding]) -> Reading | Fault:
    """No allowance covers a diagnostic that did not run."""
    if not any(finding.signature in _NOT_RUN for finding in findings):
        return Reading.of(findings)
    if gpu:
        findings = [finding.about(gpu.part) for finding in findings]
    return Fault.of(findings)
