"""Where a run keeps each server's `nvidia-bug-report.sh` output, and the note on how it went."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

SCRIPT = "nvidia-bug-report.sh"
LOG_FILE = "nvidia-bug-report.log.gz"


@dataclass(frozen=True)
class BugReportNote:
    time: float  # when the script was started
    problem: str = ""  # why the log is missing, or not whole


def log_path(host: str) -> str:
    return f"evidence/{host}/{LOG_FILE}"


def note_path(host: str) -> str:
    return f"evidence/{host}/nvidia-bug-report.json"


def write_note(run_folder: Path, host: str, note: BugReportNote) -> None:
    path = run_folder / note_path(host)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(note)))


def read_note(run_folder: Path, host: str) -> BugReportNote | None:
    try:
        written = json.loads((run_folder / note_path(host)).read_text())
        return BugReportNote(float(written["time"]), str(written["problem"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None
