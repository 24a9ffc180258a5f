"""Where data lives, and checksummed downloads into it."""

import os
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from quarterturn.errors import InputError


def data_root() -> Path:
    return Path(os.environ.get("QUARTERTURN_DATA") or "~/.cache/quarterturn").expanduser()


@dataclass(frozen=True)
class Download:
    """A file, or a tar archive of one folder, that ends up at `path` under the data root."""

    path: str
    url: str
    checksum: str

    def fetch(self) -> Path:
        """The local copy, downloaded first if there is none."""
        target = data_root() / self.path
        if target.exists():
            return target
        print(f"downloading {self.url} to {target}", file=sys.stderr)
        try:
            self._download(target)
        except (OSError, ValueError) as error:
            raise InputError(
                f"could not download {self.url} ({error}); put a copy at {target}, "
                "or set QUARTERTURN_DATA to a folder that has one"
            ) from error
        return target

    def _download(self, target: Path) -> None:
        import pooch

        target.parent.mkdir(parents=True, exist_ok=True)
        # Only the last rename makes the data visible, so a kill never leaves half a data set.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=target.parent) as scratch:
            fetched = Path(pooch.retrieve(self.url, self.checksum, "download", scratch))
            if self.url.endswith((".tar", ".tar.gz")):
                with tarfile.open(fetched) as archive:
                    archive.extractall(scratch, filter="data")
                fetched = Path(scratch, target.name)
            if not target.exists():
                fetched.replace(target)
