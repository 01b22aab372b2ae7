"""Refuses a folder in which several programs could not safely share a ledger."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_burnin.spec.errors import SpecError

MOUNTS = Path("/proc/self/mounts")

_NO_LOCKS = "so its locks do not reach other machines"
_UNSAFE_OPTIONS = {
    ("nfs", "nfs4"): {
        "nolock": _NO_LOCKS,
        "local_lock=all": _NO_LOCKS,
        "local_lock=flock": _NO_LOCKS,
        "local_lock=posix": _NO_LOCKS,
        "soft": "so a write may be lost when the server is slow",
        "softerr": "so a write may be lost when the server is slow",
    },
    ("cifs", "smb3"): {"nobrl": _NO_LOCKS},
    ("lustre",): {"localflock": _NO_LOCKS, "noflock": "so it has no locks"},
}
_LOCKS_STAY_LOCAL = ("fuse.sshfs", "fuse.s3fs", "fuse.rclone", "fuse.gcsfuse")


def require_safe_storage(path: Path) -> None:
    kind, options = _mount_of(path.parent)
    problems = [f"is on {kind}, {_NO_LOCKS}"] * (kind in _LOCKS_STAY_LOCAL)
    for kinds, unsafe in _UNSAFE_OPTIONS.items():
        found = [option for option in options if option in unsafe and kind in kinds]
        problems += [f"is on {kind} mounted with '{each}', {unsafe[each]}" for each in found]
    if problems:
        fix = "keep the ledger on a local disk, or on a hard NFS mount with locking"
        raise SpecError(str(path), f"its folder {problems[0]}; {fix}")


def _mount_of(folder: Path) -> tuple[str, list[str]]:
    """The type and options of the deepest mount above it. A later mount hides an earlier one."""
    found: tuple[str, list[str]] = ("", [])
    depth = -1
    for line in MOUNTS.read_text(errors="replace").splitlines() if MOUNTS.exists() else ():
        _, escaped, kind, options, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            found, depth = (kind, options.split(",")), len(point.parts)
    return found
