"""The commands that the shipped checks run, answered from the model. None is ever run."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Sequence

from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import Ran
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.simulation.hardware import nvml
from pytest_burnin.simulation.hardware.gpu import IDLE, SimulatedGpu
from pytest_burnin.simulation.hardware.server import DRIVER, SimulatedServer
from pytest_burnin.simulation.job import NOT_SIMULATED
from pytest_burnin.simulation.supervisor import SimulatedSupervisor

_DIAGNOSTIC = re.compile(r"dcgmi diag -r ([1-4]) -i ([0-9]+(?:,[0-9]+)*) -j")
_SECONDS_BY_LEVEL = {1: 3, 2: 150, 3: 1800, 4: 5400}
_DIAGNOSTIC_DRAW = 0.8
_DCGM_FOUND_A_FAULT = 226
# The first level that runs it, its category, its name, and what it says of each fault that it sees.
_TESTS: tuple[tuple[int, str, str, dict[str, str]], ...] = (
    (
        1,
        "Deployment",
        "software",
        {
            "off_the_bus": "Detected XID 79 on GPU {}",
            "uncorrected_ecc": "GPU {} had uncorrectable memory errors, and a remap is pending",
        },
    ),
    (2, "Hardware", "memory", {"bad_memory": "A memory mismatch was detected on GPU {}"}),
    (2, "Integration", "pcie", {"narrow_pcie": "GPU {} is running at a reduced PCI link width"}),
    (3, "Hardware", "diagnostic", {}),
    (3, "Stress", "targeted_power", {}),
)


def run_command(
    server: SimulatedServer,
    supervisor: SimulatedSupervisor,
    argv: Sequence[str],
    set_pace: Callable[[float], None],
) -> Ran:
    """`set_pace` is told how long a command that loads the GPUs will take."""
    command, gpus, status = shlex.join(argv), list(server.gpus.values()), 0
    asked = _DIAGNOSTIC.fullmatch(command)
    numbers = [int(number) for number in asked[2].split(",")] if asked else []
    if command == "nvidia-smi -q":
        output = _nvidia_smi(gpus)
    elif command == "dcgmi discovery -l":
        output = _dcgm_listing(gpus)
    elif asked and max(numbers) < len(gpus):
        level, tested = int(asked[1]), {number: gpus[number] for number in numbers}
        set_pace(_SECONDS_BY_LEVEL[level])
        for gpu in tested.values():
            gpu.draw = _DIAGNOSTIC_DRAW if level > 1 else IDLE
        supervisor.wait(_SECONDS_BY_LEVEL[level])
        output, status = _dcgm_diagnostic(tested, level)
    else:
        raise CannotJudge(
            f"this server is simulated, and has no model of `{command}`; "
            "run this check on a real server",
            signature=NOT_SIMULATED,
        )
    return {"returncode": status, "stdout": output, "stderr": "", "cut_short": None}


def _nvidia_smi(gpus: list[SimulatedGpu]) -> str:
    def rows(values: Message, indent: str = "") -> list[str]:
        return [f"{indent + name:<42}: {value}" for name, value in values.items()]

    lines = ["==============NVSMI LOG (simulated)==============", ""]
    lines += rows({"Driver Version": DRIVER, "Attached GPUs": len(gpus)})
    for gpu in gpus:
        found = nvml.snapshot(gpu)
        if found["fault"]:
            lines += ["", f"Unable to determine the device handle for GPU {gpu.pci}: GPU is lost."]
            continue
        state = found["state"]
        values = {
            "Product Name": gpu.system.gpu_name,
            "Serial Number": gpu.serial,
            "GPU UUID": gpu.uuid,
            "VBIOS Version": nvml.vbios(gpu),
            "Module ID": gpu.module,
            "PCIe Generation": state["pcie_generation"],
            "Link Width": f"{state['pcie_width']}x",
            "Replays Since Reset": found["counters"]["pcie_replays"],
            "DRAM Uncorrectable": found["counters"]["ecc_uncorrected"],
            "Remapping Pending": "Yes" if state["remapped_row_pending"] else "No",
            "GPU Current Temp": f"{state['temperature']} C",
            "Power Draw": f"{state['power']} W",
            "Current Power Limit": f"{state['power_limit']} W",
        }
        lines += ["", f"GPU 0000{gpu.pci.upper()}", *rows(values, "    ")]
    return "\n".join(lines) + "\n"


def _dcgm_listing(gpus: list[SimulatedGpu]) -> str:
    border = f"+{'-' * 8}+{'-' * 70}+"
    lines = [f"{len(gpus)} GPUs found.", border, f"| GPU ID | {'Device Information':<69}|", border]
    for number, gpu in enumerate(gpus):
        lines += [
            f"| {number:<7}| Name: {gpu.system.gpu_name:<63}|",
            f"|        | Device UUID: {gpu.uuid:<56}|",
            border,
        ]
    return "\n".join(lines) + "\n"


def _dcgm_diagnostic(gpus: dict[int, SimulatedGpu], level: int) -> tuple[str, int]:
    categories: dict[str, list[Message]] = {}
    status = 0
    for first_level, category, name, sees in _TESTS:
        if level < first_level:
            continue
        results = []
        for number, gpu in gpus.items():
            warnings = [{"warning": text.format(number)} for f, text in sees.items() if gpu.has(f)]
            result = {"status": "Fail", "warnings": warnings} if warnings else {"status": "Pass"}
            results.append({"entity_group": "GPU", "entity_id": number, **result})
            status = _DCGM_FOUND_A_FAULT if warnings else status
        categories.setdefault(category, []).append({"name": name, "results": results})
    listed = [{"category": category, "tests": tests} for category, tests in categories.items()]
    return json.dumps({"DCGM Diagnostic": {"test_categories": listed}}, indent=1) + "\n", status
