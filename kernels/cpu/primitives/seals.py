"""Numba trusts the files that it keeps, and runs whatever a damaged one holds. So each function's get a checksum."""

import hashlib
from pathlib import Path


class Seal:
    """Of the files in `folder` that have `name` in theirs."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name, self._path = Path(folder), name, Path(folder, f"{name}.sha256")

    def is_whole(self) -> bool:
        return self._path.exists() and self._path.read_bytes() == self._digest()

    def discard_files(self) -> None:
        for path in self._files():
            path.unlink(missing_ok=True)

    def renew(self) -> None:
        self._path.write_bytes(self._digest())

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.nb[ic]"))

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in self._files())).hexdigest().encode()
