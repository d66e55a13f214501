"""The image files that the rows of one data file name by path."""

import posixpath
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from finetune_trainer.base.storage.entries import fingerprint
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.data.images.decoding import MAX_BYTES
from finetune_trainer.data.readers.rows import BadRow

_S3_THREADS = 16


@dataclass(frozen=True)
class ImageFolder:
    root: UPath
    """The root that no path may leave: a volume claim, a bucket, a hub repository or a local dataset's folder."""
    directory: str
    """The data file's directory, relative to `root`."""
    follows_links: bool = False
    """Whether symlinks may lead outside `root`. The hub's cache consists of links to files elsewhere."""

    def name_of(self, path: str) -> str:
        """Returns the path relative to `root`. Raises BadRow if it lies outside."""
        if path.startswith(f"{self.root.path}/") and is_local(self.root):
            path = posixpath.relpath(path, posixpath.join(self.root.path, self.directory))
        name = posixpath.normpath(posixpath.join(self.directory, path))
        is_outside = name.startswith(("/", "../")) or "\0" in name
        if not is_outside and is_local(self.root) and not self.follows_links:
            is_outside = not (self.root / name).resolve().is_relative_to(self.root.resolve())
        if is_outside:
            raise BadRow("is outside the dataset's volume or folder; give a path inside it, relative to this file")
        return name

    def names_of(self, paths: Collection[str]) -> list[str]:
        """Returns the paths relative to `root`, skipping any outside it. Their rows are refused when they are read."""
        names = set()
        for path in paths:
            try:
                names.add(self.name_of(path))
            except BadRow:
                continue
        return sorted(names)

    def file(self, path: str) -> Path:
        """Returns the image's file in a local folder. Raises BadRow if it is missing, unreadable or too large."""
        try:
            file = Path(self.root.path, self.name_of(path))
            if not file.is_file():
                raise BadRow("does not exist; its path is relative to this file")
            if file.stat().st_size > MAX_BYTES:
                raise BadRow(f"is larger than {MAX_BYTES >> 20} MiB; scale it down")
        except OSError as error:
            raise BadRow(f"cannot be read ({error.strerror})") from error
        return file

    def fingerprints(self, paths: Collection[str]) -> list[tuple[str, str | None]]:
        """Returns each path with its file's fingerprint, or with None if the file cannot be used.

        The paths are kept as the rows give them, so that moving the dataset does not change the result.
        """

        def of(path: str) -> str | None:
            try:
                return fingerprint(UPath(self.file(path)) if is_local(self.root) else self.root / self.name_of(path))
            except (BadRow, FileNotFoundError, KeyError):  # A folder on S3 has no ETag.
                return None

        return list(zip(sorted(paths), self._map(of, sorted(paths)), strict=True))

    def local_copy(self, paths: Collection[str], scratch: Path) -> "ImageFolder":
        if is_local(self.root):
            return self

        def download(name: str) -> None:
            if (self.root / name).is_file():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                self.root.fs.get_file((self.root / name).path, str(scratch / name))

        self._map(download, self.names_of(paths))
        return ImageFolder(UPath(scratch), self.directory)

    def _map(self, work: Callable[[str], str | None], names: list[str]) -> list[str | None]:
        with ThreadPoolExecutor(_S3_THREADS if self.root.protocol == "s3" else 1) as pool:
            return list(pool.map(work, names))
