"""Plain `nvidia-smi` and `nvidia-smi -q`. Each GPU is rebuilt with the XML's tags, and read so."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement

from pytest_burnin.formats.parser import PastLimit, compiled, require_room
from pytest_burnin.nvidia.nvidia_smi import Smi, read_gpu

_ADDRESS = r"[0-9A-Fa-f]{8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d"
_DRIVER = re.compile(r"(?:Driver|KMD) Version {0,60}: (\d[\d.]{1,20})", re.ASCII)
_ATTACHED = re.compile(r"Attached GPUs {1,60}: (\d{1,6})", re.ASCII)
_HEADING = re.compile(rf"GPU ({_ADDRESS})$")
_FIELD = re.compile(r"(.{0,100}?)( {4,40})([A-Za-z][^:]{0,80}?)(?: {1,60}: ?(.{0,200}))?")
# What people grep for, and paste with no GPU above it.
_FRAGMENTS = ("Remapped Rows", "Remapping Failure Occurred", "ECC Errors", "    Fabric")
_MOST_FIELDS = 1_000_000
# Where a name in lower case is not the XML's tag. Some need the section's name too.
_TAGS = {
    "serial_number": "serial",
    "link_width/max": "max_link_width",
    "link_width/current": "current_link_width",
    "ecc_mode/current": "current_ecc",
    "mig_mode/current": "current_mig",
    "remapped_rows/uncorrectable_error": "remapped_row_unc",
    "remapped_rows/pending": "remapped_row_pending",
    "remapping_failure_occurred": "remapped_row_failure",
    "retired_pages/pending": "pending_retirement",
    "pending_page_blacklist": "pending_blacklist",
    "gpu_t_limit_temp": "gpu_temp_tlimit",
    "gpu_current_temp": "gpu_temp",
    "gpu_max_operating_temp": "gpu_temp_max_gpu_threshold",
    "memory_current_temp": "memory_temp",
    "memory_max_operating_temp": "gpu_temp_max_mem_threshold",
}
_ROW = re.compile(
    rf"\| {{1,4}}\d{{1,3}}  (?P<product>[^|]{{1,60}}?) {{1,40}}\S{{1,4}} {{0,4}}\| {{1,4}}"
    rf"(?P<address>{_ADDRESS})[^|]{{0,20}}\| {{0,30}}(?P<ecc>[^|]{{1,30}}?) ?\|"
)


class SmiQuery(Smi):
    kind = "nvidia-smi-query"
    cues = ("NVSMI LOG", "GPU 00000", "Product Name", *_FRAGMENTS)

    def __init__(self) -> None:
        super().__init__()
        self._trees: list[Element] = []
        self._paths: dict[str, list[Element]] = {}  # to the latest field, by the host before it
        self._latest: list[Element] = []
        self._fields = 0

    def feed(self, line: str) -> None:
        line = line.rstrip()
        if "NVSMI LOG" in line:
            self.recognised = True
        elif match := _HEADING.search(line):
            self._begin(line[: match.start()].strip(), match[1])
        elif match := _ATTACHED.search(line):
            self.attached = int(match[1])
        elif self.recognised and not self.driver and (match := _DRIVER.search(line)):
            self.driver = match[1]
        elif "    " in line and len(line) < 500 and (match := _FIELD.fullmatch(line)):
            host, indent, name, value = match.groups("")
            path = self._paths.get(host.strip(), self._latest)
            is_unnamed = not path or (path[0].get("id") is None and len(indent) < 8)
            if is_unnamed and (name in _FRAGMENTS or (name, value) == ("Fabric", "")):
                path = self._begin(host.strip(), None)
            if path:
                self._add(path, len(indent) // 4, name, value)

    def _begin(self, host: str, address: str | None) -> list[Element]:
        require_room(self._trees, "reports of GPUs")
        self.recognised = True
        self._trees.append(Element("gpu", {"id": address} if address else {}))
        self._latest = self._paths[host] = [self._trees[-1]]
        return self._latest

    def _add(self, path: list[Element], depth: int, name: str, value: str) -> None:
        self._fields += 1
        if self._fields > _MOST_FIELDS:
            raise PastLimit("it holds over a million of nvidia-smi's fields")
        del path[depth:]
        tag = re.sub(r"[^a-z0-9]+", "_", name.lower())
        tag = _TAGS.get(f"{path[-1].tag}/{tag}") or _TAGS.get(tag, tag)
        if len(path) > 1 and path[1].tag.endswith("_reasons"):
            tag = f"clocks_event_reason_{tag}"
        path.append(SubElement(path[-1], tag))
        path[-1].text = value
        if tag == "processes":  # the last section that matters; other output may follow
            path.clear()

    def close(self) -> None:
        def is_whole(gpu: Element) -> bool:
            """With `-d` there is no product, and only the sections that were asked for."""
            last = "*/*" if gpu.find("product_name") is None else "processes"
            return "id" in gpu.attrib and gpu.find(last) is not None

        self.gpus = [read_gpu(tree) for tree in self._trees]
        self.complete = all(map(is_whole, self._trees))


class SmiTable(Smi):
    """Also what nvidia-smi says in place of its output, or beside it, in any form."""

    kind = "nvidia-smi"
    cues = ("NVIDIA-SMI", "| 0000", "|   0000", "NVML", "device handle", "infoROM", "No devices")
    troubles = compiled(
        {
            "gpu.lost": r"Unable to determine the device handle for (?P<gpu>GPU ?\S{1,20}):"
            r".{0,40}?(Unknown Error|GPU is lost)",
            "gpu.unreadable": r"Unable to determine the device handle",
            "gpu.inforom": r"infoROM is corrupted(?: at (?P<gpu>gpu \S{1,20}))?",
            "gpu.not_initialised": r"Failed to initialize NVML|NVIDIA-SMI (has failed|couldn't)",
            "gpu.none": r"No devices were found",
        }
    )

    def __init__(self) -> None:
        super().__init__()
        self._trees: list[Element] = []
        self._in_a_row = False
        self._open = self._abandoned = False

    def feed(self, line: str) -> None:
        if self.complains(line):
            return
        if "| NVIDIA-SMI " in line:
            self._abandoned |= self._open
            self.recognised = self._open = True
            self.driver = match[1] if (match := _DRIVER.search(line)) else None
        elif match := _ROW.search(line):
            require_room(self._trees, "reports of GPUs")
            self.recognised = self._open = self._in_a_row = True
            gpu = Element("gpu", id=match["address"])
            SubElement(gpu, "product_name").text = match["product"]
            counts = SubElement(SubElement(gpu, "ecc_errors"), "volatile")
            SubElement(counts, "uncorrectable").text = match["ecc"]
            self._trees.append(gpu)
        elif self._in_a_row and "+-----" in line:
            self._open = self._in_a_row = False
        if self._in_a_row and "ERR!" in line:
            self._trees[-1].text = "ERR!"

    def close(self) -> None:
        self.complete = not self._open and not self._abandoned
        self.gpus = [read_gpu(tree) for tree in self._trees]
