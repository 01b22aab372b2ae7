"""`dcgmi diag`, as a table or as JSON, from DCGM 2 to 4."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_burnin.formats.parser import MOST_DOCUMENT_CHARACTERS, MOST_KEPT, Parser, at, excerpt

_JSON_START = re.compile(r'"DCGM (GPU )?Diagnostic"\s{0,9}:')
_JSON_KEYS = ('"test_categories"', '"test_summary"', '"error_category"')
_RUNTIME_ERROR = re.compile(r'"runtime_error"\s{0,9}:\s{0,9}"([^"]{1,300})')
_COULD_NOT_RUN = re.compile(
    r"Error: (Unable to \w{1,9} diagnostic|unable to establish a connection|Diagnostic c"
    r"|Unable to (connect to|start an embedded) host engine|unable to initialize DCGM)"
)
_ROW = re.compile(r"\|([^|]{1,80})\|([^|]{1,400})\|$")
_CATEGORY = re.compile(r"-{3}  (\w[\w ]{0,30}?)  -{3}")
_BORDER = re.compile(r"\+-{20,80}\+-{20}")
_STATUS = re.compile(r"(?:GPU ?(\d{1,4}): ?)?(Pass|Fail|Warn|Skip|Not Run)(?:$| - (.*))", re.ASCII)


@dataclass
class DcgmWarning:
    text: str
    error_id: int | None = None  # of dcgm_errors.h; only the JSON has it, from DCGM 3.2 on
    gpus: set[int] = field(default_factory=set)  # of the result that it came with


@dataclass
class DcgmTest:
    name: str
    category: str
    gpus: dict[str, set[int]] = field(default_factory=dict)  # by status; empty if none is named
    warnings: list[DcgmWarning] = field(default_factory=list)

    def warnings_about(self, gpu: int | None) -> list[DcgmWarning]:
        its = [each for each in self.warnings if each.gpus == {gpu}]
        named = [each for each in self.warnings if re.search(rf"GPU ?{gpu}\b", each.text)]
        return its or named or self.warnings

    def add(self, status: str, named: object) -> set[int]:
        numbers = set(map(int, re.findall(r"\d{1,4}", str(named), re.ASCII)))
        self.gpus.setdefault(status.lower(), set()).update(numbers)
        return numbers


def _objects(parent: Any, key: str) -> Iterator[dict[str, Any]]:
    found = at(parent, key)
    listed = found if isinstance(found, list) else [found]
    return (each for each in listed if isinstance(each, dict))


def _json_tests(diagnostic: Any) -> Iterator[DcgmTest]:
    for category in _objects(diagnostic, "test_categories"):
        for entry in _objects(category, "tests"):
            test = DcgmTest(str(entry.get("name")), str(category.get("category")))
            for result in (*_objects(entry, "results"), *_objects(entry, "test_summary")):
                named = result.get("gpu_ids", result.get("gpu_id", ""))
                if result.get("entity_group") == "GPU":
                    named = result.get("entity_id", "")
                gpus = test.add(str(result.get("status")), named)
                warnings = result.get("warnings") or []
                for each in warnings if isinstance(warnings, list) else [warnings]:
                    fields = each if isinstance(each, dict) else {"warning": each}
                    code = fields.get("error_id")
                    code = code if isinstance(code, int) else None
                    test.warnings.append(DcgmWarning(str(fields.get("warning")), code, gpus))
            yield test


def listed_gpus(discovery: str) -> dict[int, str]:
    """UUIDs by DCGM's own ids, from `dcgmi discovery -l`."""
    found, number = {}, None
    for line in discovery.splitlines():
        if match := re.match(r"\| {1,9}(\d{1,4}) {1,9}\|", line, re.ASCII):
            number = int(match[1])
        if number is not None and (match := re.search(r"Device UUID: (GPU-[\w-]+)", line)):
            found[number] = match[1]
    return found


def gpus_named_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"GPU ?(\d{1,4})", text, re.ASCII)))


def _shape(prefix: str) -> str:
    return re.sub(r"\d", "0", prefix)


class DcgmDiag(Parser):
    kind = "dcgm-diag"
    cues = ("iagnostic", "| Pass", "| Fail", ": Fail", "nable to ", *_JSON_KEYS)

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[DcgmTest] = []
        self.could_not_run: str | None = None
        self._json: list[str] = []
        self._json_size = 0
        self._json_prefix = ""
        self._category = ""
        self._in_warning = False
        self._table_open = False
        self._damaged = False

    @property
    def complete(self) -> bool:
        return not self._table_open and not self._damaged and bool(self.tests or self._json)

    def passed_a_test(self, gpu: int, of_hardware: bool) -> bool:
        tests = (t for t in self.tests if not of_hardware or t.category.lower() != "deployment")
        passes = [test.gpus["pass"] for test in tests if "pass" in test.gpus]
        return any(gpu in named or not named for named in passes)

    def feed(self, line: str) -> None:
        if match := _RUNTIME_ERROR.search(line):
            self.could_not_run = excerpt(match[1])
        elif _COULD_NOT_RUN.search(line):
            self.recognised, self.could_not_run = True, excerpt(line)
        self._keep_for_json(line)
        if "Successfully ran diagnostic" in line:
            self._damaged |= self._table_open
            self.recognised = self._table_open = True
        elif match := _CATEGORY.search(line):
            self._damaged |= not self._table_open  # a fragment, with no header
            self._category, self._table_open = match[1], True
        elif _BORDER.search(line):
            self._table_open &= not self._category
            self._category = ""
        elif match := _ROW.search(line.rstrip()):
            self._table_row(match[1].strip(), match[2])

    def _keep_for_json(self, line: str) -> None:
        """Without the host, rank or time that stands before each line, if one does."""
        if match := _JSON_START.search(line):
            self.recognised = True
            self._json_prefix = _shape(line[: match.start()][:200].rstrip(" \t{"))
        elif not self._json:
            if any(key in line for key in _JSON_KEYS):  # a fragment that lacks its start
                self.recognised = self._damaged = True
            return
        width = len(self._json_prefix)
        self._json_size += len(line) + 1
        if self._json_size <= MOST_DOCUMENT_CHARACTERS:
            self._json.append(line[width:] if _shape(line[:width]) == self._json_prefix else line)

    def _table_row(self, name: str, cell: str) -> None:
        if (name, cell.strip()) == ("Diagnostic", "Result"):
            self._damaged |= bool(self._category)  # the table before it never closed
            self.recognised = self._table_open = True
        elif len(self.tests) >= MOST_KEPT:
            self._damaged = True
        elif status := _STATUS.match(cell.strip()):
            self.recognised |= bool(self._category or status[1] or status[3])
            self._damaged |= self.recognised and not self._table_open
            if name or not self.tests:
                self.tests.append(DcgmTest(name, self._category))
            self.tests[-1].add(status[2], status[1] or status[3] or "")
            self._in_warning = False
        elif self.tests and self._table_open:
            # The table wraps in mid-word, with one space of padding on each side.
            text, warnings = cell[1:-2] if len(cell) == 48 else cell, self.tests[-1].warnings
            if name:
                self._in_warning = name.startswith(("Warning", "Error")) and len(warnings) < 100
                gpus = gpus_named_in(name)
                warnings += [DcgmWarning(text, None, gpus)] if self._in_warning else []
            elif self._in_warning:
                warnings[-1].text = (warnings[-1].text + text)[:2000]

    def close(self) -> None:
        if not self._json:
            return
        document = "\n".join(self._json)
        self._damaged |= self._json_size > MOST_DOCUMENT_CHARACTERS
        for piece in _JSON_START.split(document)[2::2][:MOST_KEPT]:  # one for each iteration
            try:
                self.tests += _json_tests(
                    json.JSONDecoder(strict=False).raw_decode(piece.strip())[0]
                )
            except (ValueError, RecursionError):
                self._damaged = True
                if re.search(r'"status"\s{0,9}:\s{0,9}"fail"', piece, re.IGNORECASE):
                    self.tests.append(DcgmTest("unreadable", "", {"fail": set()}))

    def facts(self) -> dict[str, Any]:
        failed = [test.gpus["fail"] for test in self.tests if "fail" in test.gpus]
        return {
            "failed": bool(failed or self.could_not_run),
            "failed_gpus": sorted(set().union(*failed)),
        }
