"""A disk that fills, or loses what it was to sync, underneath the calls that a journal makes."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from pytest_burnin.results import journal_file


class Disks:
    """`trouble` befalls the disk of `folder`. Another disk holds `other`."""

    def __init__(self, folder):
        self.trouble, self.other_is_full = None, False
        self.failures = 0  # of writes and syncs
        self._folder, self._synced = folder.resolve(), {}
        elsewhere = [p for p in ("/dev/shm", "/var/tmp", "/tmp") if os.path.isdir(p)]
        parent = next(p for p in elsewhere if os.stat(p).st_dev != folder.stat().st_dev)
        self.other = Path(tempfile.mkdtemp(prefix="other-disk-", dir=parent))
        self._patch, self._pwrite = pytest.MonkeyPatch(), os.pwrite
        self._patch.setenv("TMPDIR", str(self.other))
        self._patch.setattr(journal_file, "_OTHER_DISKS", ())
        self._patch.setattr(os, "pwrite", self._write)
        self._patch.setattr(os, "fsync", self._sync)

    def _trouble_of(self, descriptor):
        if Path(os.readlink(f"/proc/self/fd/{descriptor}")).is_relative_to(self._folder):
            return self.trouble
        return "full" if self.other_is_full else None

    def _write(self, descriptor, data, place):
        if self._trouble_of(descriptor) == "full":
            self.failures += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._pwrite(descriptor, data, place)

    def _sync(self, descriptor):
        """After a failure, as on Linux, what was not written is gone and the next one succeeds."""
        its = os.fstat(descriptor)
        if self._trouble_of(descriptor) == "loses":
            start = self._synced.get(its.st_ino, its.st_size)
            self._pwrite(descriptor, bytes(max(0, its.st_size - start)), start)
            self.failures += 1
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self._synced[its.st_ino] = its.st_size

    @contextlib.contextmanager
    def other_out_of_reach(self):
        """As from another machine."""
        away = self.other.rename(f"{self.other}-away")
        try:
            yield
        finally:
            away.rename(self.other)

    def close(self):
        self._patch.undo()
        shutil.rmtree(self.other)
