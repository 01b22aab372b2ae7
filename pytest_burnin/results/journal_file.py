"""The journal's bytes, on a disk that may fill or fail.

While a head writes, `journal.open` lies beside the journal, and names the folders on other disks
in which a spare copy would be kept. Once the disk refuses an event, the head renames that file to
`journal.cut`, which takes no room, and keeps the spare.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "journal.jsonl"
_OPEN, _CUT = "journal.open", "journal.cut"
OWN_NAMES = (FILE_NAME, _OPEN, _CUT)

_OTHER_DISKS = ("/var/tmp", "/tmp", "~", "/dev/shm")
_BLOCK = 2**20
_MOST_UNSYNCED = 8 * 2**20  # the plan of a large fleet is a hundred times as long


class _Copy:
    """The first `written` bytes of the journal are in it, and the first `synced` on its disk."""

    def __init__(self, path: Path, mode: str) -> None:
        """Raises `BlockingIOError` if another run is writing to it."""
        self.path, self.file = path, path.open(mode, buffering=0)
        self.written = self.synced = 0
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.file.close()
            raise
        except OSError:  # some network file systems have no locks
            pass

    def write(self, tail: bytes | bytearray, start: int) -> None:
        """`tail` is the journal from `start` on. It goes over any half line of a killed head."""
        while self.written < start + len(tail):
            self.written += os.pwrite(
                self.file.fileno(), tail[self.written - start :], self.written
            )

    def take_from(self, source: Path, length: int) -> None:
        with source.open("rb") as file:
            while self.written < length:
                if not (block := file.read(min(_BLOCK, length - self.written))):
                    raise OSError(errno.EIO, "the journal has shrunk", str(source))
                self.write(block, self.written)
        self.sync()

    def sync(self) -> None:
        try:
            if self.synced < self.written:
                os.fsync(self.file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # it has no fsync
                # The kernel drops what it could not write, and a second fsync would succeed.
                self.written = self.synced
                raise
        self.synced = self.written


class JournalFile:
    """Events that the disk has not yet confirmed stay in memory, and are written again."""

    def __init__(self, folder: Path, mode: str) -> None:
        self._own, self._tail = _Copy(folder / FILE_NAME, mode), bytearray()
        self._forget_the_note()

    def _forget_the_note(self) -> None:
        self._note: Path | None = None
        self._spare: _Copy | None = None
        self._has_ended = False
        name = f"burnin-{self.path.parent.name[:80]}-{secrets.token_hex(6)}"
        parents = dict.fromkeys(filter(None, (os.environ.get("TMPDIR"), *_OTHER_DISKS)))
        self._refuges = [Path(os.path.abspath(os.path.expanduser(p)), name) for p in parents]
        self._untried = iter(self._refuges)

    @property
    def path(self) -> Path:
        return self._own.path

    @property
    def length(self) -> int:
        return self._own.synced + len(self._tail)

    def go_on_from(self, place: int) -> None:
        self._own.written = self._own.synced = place

    def change_its_start(self, old: bytes, new: bytes) -> None:
        """Makes an older version refuse the journal. `old` and `new` have one length."""
        with contextlib.suppress(OSError):
            if os.pread(self._own.file.fileno(), len(old), 0) == old:
                os.pwrite(self._own.file.fileno(), new, 0)

    def restore_from_spare(self) -> None:
        """Completes the journal from an earlier head's spare, or raises `OSError`."""
        if (found := find(self.path.parent)).path != self.path:
            self._own.take_from(found.path, found.path.stat().st_size)
            with contextlib.suppress(FileNotFoundError):
                self.path.with_name(_CUT).rename(self.path.with_name(_OPEN))

    def move_to(self, folder: Path) -> None:
        """Go on in a copy, and leave the file as it is."""
        (copy := _Copy(folder / FILE_NAME, "wb")).take_from(self.path, self._own.synced)
        self._own.file.close()
        self._own = copy
        self._forget_the_note()

    def append(self, line: bytes, is_the_last: bool = False) -> None:
        self._tail += line
        self._has_ended = is_the_last
        with contextlib.suppress(OSError):
            self._write(and_sync=len(self._tail) > _MOST_UNSYNCED and not self._spare)

    def flush(self) -> None:
        """Raises `OSError` unless its own disk now holds every event."""
        self._write(and_sync=True)

    def close(self) -> None:
        for copy in filter(None, (self._own, self._spare)):
            copy.file.close()

    def _write(self, and_sync: bool) -> None:
        try:
            self._note = self._note or self._leave_a_note()
            self._own.write(self._tail, self._own.synced)
            if and_sync:
                self._own.sync()
        except OSError:
            self._rename_the_note(_CUT)
            self._keep_a_spare(self._untried, and_sync)
            raise
        if and_sync:
            self._tail.clear()
            self._rename_the_note(_OPEN)
            self._drop_the_spare()
            self._untried = iter(self._refuges)
            if self._has_ended:
                with contextlib.suppress(OSError):
                    self._note.unlink()
        elif self._spare:
            self._keep_a_spare(self._untried, and_sync)

    def _leave_a_note(self) -> Path:
        note, draft = self.path.with_name(_OPEN), self.path.with_name(f".{_OPEN}")
        said = {"from": self._own.synced, "user": os.geteuid(), "spares": self._refuges}
        try:
            draft.write_text(json.dumps(said, default=str))
            draft.replace(note)
        finally:
            draft.unlink(missing_ok=True)
        self.path.with_name(_CUT).unlink(missing_ok=True)
        return note

    def _rename_the_note(self, name: str) -> None:
        if self._note and self._note.name != name:
            with contextlib.suppress(OSError):
                self._note = self._note.rename(self._note.with_name(name))

    def _keep_a_spare(self, refuges: Iterable[Path], and_sync: bool) -> None:
        """A spare that lacks an event is removed, so that any spare which is found is whole."""
        try:
            if self._spare:
                self._spare.write(self._tail, self._own.synced)
                if and_sync:
                    self._spare.sync()
                return
        except OSError:
            self._drop_the_spare()
        for refuge in refuges:
            try:
                if refuge.parent.stat().st_dev != os.fstat(self._own.file.fileno()).st_dev:
                    refuge.mkdir(0o700)
                    self._spare = spare = _Copy(refuge / ".partial", "xb")
                    spare.take_from(self.path, self._own.synced)
                    spare.write(self._tail, self._own.synced)
                    spare.sync()
                    spare.path = spare.path.rename(refuge / FILE_NAME)
                    return
            except OSError:
                self._drop_the_spare()

    def _drop_the_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            with contextlib.suppress(OSError):  # NFS tells of a failed write here too
                spare.file.close()
            shutil.rmtree(spare.path.parent, ignore_errors=True)

    def refuge(self) -> Path | None:
        """A folder on another disk that holds the whole journal."""
        self._keep_a_spare(self._refuges, and_sync=True)
        return self._spare.path.parent if self._spare else None

    def lines_at(self, places: Iterable[int]) -> list[bytes]:
        lines, synced = [], self._own.synced
        with self.path.open("rb") as file:
            for place in places:
                if place < synced:
                    file.seek(place)
                    lines.append(file.readline())
                else:
                    start = place - synced
                    lines.append(bytes(self._tail[start : self._tail.index(b"\n", start)]))
        return lines


class Found(NamedTuple):
    path: Path  # of the journal, or of its spare
    is_open: bool = False  # it has all that its head has heard, whether or not that still lives
    cut_after: int | None = None  # a head that began to write here could not write everything


def find(folder: Path) -> Found:
    own = folder / FILE_NAME
    for name in (_CUT, _OPEN):
        try:
            text = (folder / name).read_text()
        except FileNotFoundError:
            continue
        try:
            note = json.loads(text)
        except ValueError:  # the power went before it was on the disk
            return Found(own, cut_after=0)
        for spare in (Path(refuge, FILE_NAME) for refuge in note["spares"]):
            with contextlib.suppress(OSError):
                if (its := spare.stat()).st_uid == note["user"] and its.st_size >= _size_of(own):
                    return Found(spare, is_open=True)
        return Found(own, name == _OPEN, note["from"] if name == _CUT else None)
    return Found(own)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
