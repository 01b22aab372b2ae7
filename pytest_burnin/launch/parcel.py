"""Files that travel to a server, where they lie under one folder as they lie under / here."""

from __future__ import annotations

import base64
import io
import tarfile
from collections.abc import Mapping
from pathlib import Path


def pack(files: Mapping[Path, tuple[bytes, int]]) -> str:
    """Each file's content and mode, by its absolute path, as a tar.gz in base64."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, (content, mode) in files.items():
            entry = tarfile.TarInfo(str(path).lstrip("/"))
            entry.size, entry.mode, entry.mtime = len(content), mode & 0o777, 10**9
            archive.addfile(entry, io.BytesIO(content))
    return base64.encodebytes(packed.getvalue()).decode()


def unpack(parcel: str, root: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(parcel))) as archive:
        for entry in archive:
            if (content := archive.extractfile(entry)) and ".." not in Path(entry.name).parts:
                path = root / entry.name.lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
                path.chmod(entry.mode | 0o600)
