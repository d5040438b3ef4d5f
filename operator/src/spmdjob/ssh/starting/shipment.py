"""The user's code, read once, of which each host is sent the files that it lacks."""

import zlib
from pathlib import Path

from spmd_supervisor.host.code import FOLDER, LINK, file_mark


class Shipment:
    def __init__(self, folder: Path | None) -> None:
        """With no folder it is empty. Raises Invalid."""
        self.listing: dict[str, str] = {}
        self._contents: dict[str, bytes] = {}
        self._packed: dict[tuple[str, ...], bytes] = {}
        if folder is not None:
            self._read(folder)
        self.size = sum(map(len, self._contents.values()))

    def packed(self, paths: list[str]) -> tuple[dict[str, int], bytes]:
        """Hosts mostly lack the same files, which are compressed once."""
        contents = {path: self._contents[path] for path in paths if path in self._contents}
        if (key := tuple(contents)) not in self._packed:
            self._packed[key] = zlib.compress(b"".join(contents.values()), 1)
        return {path: len(content) for path, content in contents.items()}, self._packed[key]

    def _read(self, folder: Path) -> None:
        from spmdjob.access import code

        with code.reading(folder) as (root, sizes):
            for path in sizes:
                name = path.relative_to(root).as_posix()
                if path.is_symlink():
                    self.listing[name] = LINK + code.link_target(path, root)
                elif path.is_dir():
                    self.listing[name] = FOLDER
                else:
                    self._contents[name] = path.read_bytes()
                    self.listing[name] = file_mark(path.stat().st_mode, self._contents[name])
