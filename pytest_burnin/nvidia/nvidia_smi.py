"""`nvidia-smi -q -x`, and what all its forms say of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from pytest_burnin.formats.parser import MOST_DOCUMENT_CHARACTERS, MOST_KEPT, Parser

_START = re.compile(r"<nvidia_smi_log>|<gpu id=")
_GPU = re.compile(r"<gpu[ >]")
_DRIVER = re.compile(r"<(?:driver|kmd)_version>([^<]{1,40})<")
_ATTACHED = re.compile(r"<attached_gpus>(\d{1,6})<", re.ASCII)
_UNREADABLE = ("GPU is lost", "GPU requires reset", "Unknown Error", "ERR!")
_FABRIC_IS_WELL = (
    *("", "N/A", "Not Supported", "Completed", "Success", "Healthy", "Full", "False", "None"),
)
_FABRIC_FIELDS = re.compile("state|status|summary|bandwidth|route_.*|access_.*|incorrect_.*")
_TEMPERATURES = (
    "gpu_temp_tlimit",
    "gpu_temp",
    "gpu_temp_max_gpu_threshold",
    "memory_temp",
    "gpu_temp_max_mem_threshold",
)


@dataclass(frozen=True)
class SmiGpu:
    address: str
    product: str | None
    serial: str | None
    module: int | None
    width: int | None
    max_width: int | None
    ecc_on: bool | None
    mig_on: bool
    uncorrected_volatile: int | None
    uncorrected_lifetime: int | None
    remapped_for_uncorrected: int | None
    fabric_troubles: dict[str, str]  # the fields that are not well, like {"state": "In Progress"}
    flags: tuple[str, ...]  # the tags that say Yes, like "remapped_row_pending"
    slowdowns: tuple[str, ...]  # the active clock events, like "hw_thermal_slowdown"
    temperatures: tuple[int | None, ...]  # in the order of `_TEMPERATURES`
    recovery_action: str | None
    unreadable: str | None  # what stands in place of its values if the GPU does not answer


def _text(element: ElementTree.Element, path: str) -> str | None:
    text = (element.findtext(path) or "").strip()
    return None if text in ("", "N/A") else text


def _integer(text: str | None) -> int | None:
    match = re.fullmatch(r"(-?\d{1,20})(x| C)?", (text or "").strip(), re.ASCII)
    return int(match[1]) if match else None


def _uncorrected(counts: ElementTree.Element | None) -> int | None:
    """Each error once, in any of the three layouts."""
    if counts is None:
        return None
    if (old := counts.find("double_bit")) is not None:
        total = _integer(old.findtext("total"))
        cells = list(old) if total is None else old.findall("total")
    else:
        cells = [cell for cell in counts if "uncorrectable" in cell.tag]
        if any(c.tag.startswith("sram_uncorrectable_") and _integer(c.text) for c in cells):
            cells = [cell for cell in cells if cell.tag != "sram_uncorrectable"]
    values = [value for cell in cells if (value := _integer(cell.text)) is not None]
    return sum(values) if values else None


def read_gpu(gpu: ElementTree.Element) -> SmiGpu:
    leaves = [(leaf.tag, (leaf.text or "").strip()) for leaf in gpu.iter()]
    ecc, action = _text(gpu, "ecc_mode/current_ecc"), _text(gpu, "gpu_recovery_action")
    return SmiGpu(
        address=re.sub(r"^0000(?=\w{4}:)", "", gpu.get("id", "unknown")).lower(),
        product=_text(gpu, "product_name"),
        serial=_text(gpu, "serial"),
        module=_integer(_text(gpu, ".//gpu_module_id") or _text(gpu, ".//module_id")),
        width=_integer(_text(gpu, ".//current_link_width")),
        max_width=_integer(_text(gpu, ".//max_link_width")),
        ecc_on=None if ecc is None else ecc == "Enabled",
        mig_on=_text(gpu, "mig_mode/current_mig") == "Enabled",
        uncorrected_volatile=_uncorrected(gpu.find("ecc_errors/volatile")),
        uncorrected_lifetime=_uncorrected(gpu.find("ecc_errors/aggregate")),
        remapped_for_uncorrected=_integer(_text(gpu, ".//remapped_row_unc")),
        fabric_troubles={
            leaf.tag: text
            for leaf in gpu.iterfind("fabric//*")
            if _FABRIC_FIELDS.fullmatch(leaf.tag)
            and (text := (leaf.text or "").strip()) not in _FABRIC_IS_WELL
        },
        flags=tuple(tag for tag, text in leaves if text == "Yes"),
        slowdowns=tuple(
            tag.partition("_reason_")[2]
            for tag, text in leaves
            if "_reason_" in tag and text == "Active"
        ),
        temperatures=tuple(_integer(_text(gpu, f"temperature/{tag}")) for tag in _TEMPERATURES),
        recovery_action=action if re.search("Reset|Reboot|Drain|Recover", action or "") else None,
        unreadable=next((word for word in _UNREADABLE if any(word in t for _, t in leaves)), None),
    )


class Smi(Parser):
    def __init__(self) -> None:
        super().__init__()
        self.gpus: list[SmiGpu] = []  # a GPU appears again in each snapshot of a loop
        self.driver: str | None = None
        self.attached: int | None = None
        self.complete = False

    def facts(self) -> dict[str, Any]:
        latest = list({gpu.address: gpu for gpu in self.gpus}.values())
        counts = [g.uncorrected_volatile for g in latest if g.uncorrected_volatile is not None]
        return {
            "gpus": len(latest),
            "product": latest[0].product if latest else None,
            "driver": self.driver,
            "pcie_width": latest[0].width if latest else None,
            "ecc_uncorrected_volatile": sum(counts) if counts else None,
        }


class NvidiaSmi(Smi):
    """Each `<gpu>` is parsed alone. So the XML parser never sees a DOCTYPE, and has no entity to
    expand, and the GPUs before a cut are still read."""

    kind = "nvidia-smi-xml"
    cues = ("<nvidia_smi_log>", "<gpu id=")

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._size = 0

    def feed(self, line: str) -> None:
        if self._lines or _START.search(line):
            self.recognised = True
            self._size += len(line) + 1
            if self._size <= MOST_DOCUMENT_CHARACTERS:
                self._lines.append(line)

    def close(self) -> None:
        document = "\n".join(self._lines)
        opened, closed = document.count("<nvidia_smi_log>"), document.count("</nvidia_smi_log>")
        self.complete = opened == closed > 0 and self._size <= MOST_DOCUMENT_CHARACTERS
        self.driver = match[1].strip() if (match := _DRIVER.search(document)) else None
        self.attached = int(match[1]) if (match := _ATTACHED.search(document)) else None
        for piece in _GPU.split(document)[1:MOST_KEPT]:
            body, end, _ = piece.partition("</gpu>")
            try:
                self.gpus.append(read_gpu(ElementTree.fromstring(f"<gpu {body}{end}")))
            except (ElementTree.ParseError, ValueError):
                self.complete = False
