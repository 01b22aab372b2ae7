"""What went wrong in DCGM's diagnostic, and whether that was the hardware or the set-up."""

from __future__ import annotations

import re

from pytest_burnin.diagnosis.logs.outcome import Diagnosis
from pytest_burnin.formats.parser import excerpt
from pytest_burnin.nvidia.dcgm_output import DcgmDiag, DcgmTest, DcgmWarning, gpus_named_in
from pytest_burnin.results.parts import THE_HOST, Part

# Ids of dcgm_errors.h that say nothing against a GPU.
_NOT_THE_HARDWARE = {
    *(18, 22, 23, 24, 28, 89, 90, 96, 124),  # files, libraries, permissions and the environment
    *(25, 29, 55, 60, 61, 72, 74, 75, 76, 77),  # other processes, and a GPU's settings
    *(108, 112, 122, 123, 127),  # Fabric Manager and IMEX
    *(20, 21, 48, 59, 68, 78, 82, 117),  # nothing to test, or a wrong parameter
    *(56, 73),  # memory that could not be allocated
    *(11, 19, 26, 27, 32, 37, 49, 53, 67, 69, 97),  # DCGM's own workings
    *(47, 91, 92, 93, 94, 130),  # a test, or its helper, that did not finish
}
_BY_THEIR_TEXT = {
    *(1, 2, 44, 51, 54, 64, 65, 66, 129),  # a call failed, and only its text says why
    *(113, 114),  # copies between GPUs over PCIe, which the IOMMU and ACS break
}
# Tables, and JSON before DCGM 3.2, have no ids. These are the words of one id of each kind above.
# A table wraps anywhere, so they are matched with all spaces taken out.
_ID_BY_WORDS = {
    error_id: re.compile(words.replace(" ", ""), re.IGNORECASE)
    for error_id, words in {
        18: "could not be accessed directly|Cannot open library|denylist|Cannot get pointer to"
        "|environment variable|does not have permissions|graphics contexts|Persistence mode"
        "|ECC is not enabled|ECC Memory is not turned on|is in a pending state|Enforced power limit"
        "|Operating Mode|clocks <=|Had to restore|Fabric Manager|Fabric State|IMEX|Bad parameter"
        "|number of devices NVML|corresponding CUDA device|No valid GPUs|Couldn't allocate"
        "|Cannot allocate|Cannot reliably read|Error calling NVML|host engine|Could not query field"
        "|Unable to (get field|generate|add field)|Error using DCGM API|aborted early",
        44: "internal error|Error using CUDA API|API call .{1,60}? failed|CUDA context|cuInit"
        "|Unknown error|Unrecognized error|Detected NCCL error|over PCIe in a peer",
        86: r"by GPU \d+ in a peer|to GPU \d+ in a peer",
    }.items()
}
# Beside a pass or a skip.
_NO_FAULT = re.compile("skip|persistence mode|proceeding with test", re.IGNORECASE)
_COPIES_OVER_ANY_LINK = {86, 87}
_KNOWN_IDS = range(1, 133)
_HARDWARE_WORDS = re.compile(
    r"retire|remap|inforom|sram|xid|uncorrect|illegal|misaligned|launch fail|launch timed out",
    re.IGNORECASE,
)
_ALSO_OF_GOOD_GPUS = re.compile(
    "may affect the results|reach idle"  # nvbandwidth's refusal, under the id of any threshold
    "|thermal violations|sw_thermal_slowdown"  # the software's, which a cold GB200 shows too
    "|running at PCI link",  # DCGM demands the widest wiring, whatever the slot
    re.IGNORECASE,
)


def diagnose_dcgm(run: DcgmDiag, all_on_nvlink: bool = False) -> Diagnosis:
    by_their_text = _BY_THEIR_TEXT | (set() if all_on_nvlink else _COPIES_OVER_ANY_LINK)
    diagnosis = Diagnosis()
    for test in run.tests:
        _diagnose_dcgm_test(test, by_their_text, diagnosis)
    if run.could_not_run:
        diagnosis.add("error", "dcgm.not_run", f"the diagnostic could not run: {run.could_not_run}")
    elif not run.complete:
        diagnosis.cut_short("the diagnostic's output is not whole")
    elif not diagnosis.findings and not any("pass" in test.gpus for test in run.tests):
        diagnosis.add("error", "dcgm.not_run", "the diagnostic ran no test")
    return diagnosis


def _diagnose_dcgm_test(test: DcgmTest, by_their_text: set[int], diagnosis: Diagnosis) -> None:
    signature = "dcgm." + re.sub(r"\W+", "_", test.name.lower())
    untold = list(test.warnings)
    for status, named in test.gpus.items():
        gpus: list[int | None] = [*sorted(named)] or [None]
        for gpu in gpus if status != "pass" else ():
            part = _gpu(gpu)
            if status in ("skip", "not run"):
                diagnosis.notes.append(f"{test.name} was skipped {part}".strip())
                continue
            warnings = test.warnings_about(gpu)
            untold = [each for each in untold if each not in warnings]
            why = excerpt("; ".join(each.text for each in warnings))
            hardware = any(
                _is_the_hardware(test, each, by_their_text)
                for each in warnings or [DcgmWarning("")]
            )
            message = f"DCGM's {test.name} test says {status}" + (f": {why}" if why else "")
            diagnosis.add(
                "fail" if status == "fail" and hardware else "error", signature, message, part
            )
    for warning in untold:
        about = warning.gpus or gpus_named_in(warning.text)
        message = f"DCGM's {test.name} test did not fail, but warns: {excerpt(warning.text)}"
        if _NO_FAULT.search(warning.text):
            diagnosis.notes.append(message)
        else:
            diagnosis.add(
                "error", signature, message, _gpu(min(about) if len(about) == 1 else None)
            )


def _gpu(number: int | None) -> Part:
    return THE_HOST if number is None else Part("", "GPU", "gpu", number)


def _is_the_hardware(test: DcgmTest, warning: DcgmWarning, by_their_text: set[int]) -> bool:
    squeezed = "".join(warning.text.split())
    by_words = (error_id for error_id, words in _ID_BY_WORDS.items() if words.search(squeezed))
    error_id = warning.error_id if warning.error_id in _KNOWN_IDS else next(by_words, None)
    if error_id in _NOT_THE_HARDWARE or _ALSO_OF_GOOD_GPUS.search(warning.text):
        return False
    if error_id in by_their_text:
        return bool(_HARDWARE_WORDS.search(warning.text))
    # Deployment tests check the set-up, and a test of unknown category might be one.
    is_of_the_set_up = test.category.strip().lower() in ("deployment", "")
    if warning.error_id in _KNOWN_IDS or not is_of_the_set_up:
        return True
    return bool(_HARDWARE_WORDS.search(test.name + warning.text))
