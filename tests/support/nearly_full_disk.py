"""`yb-extract` on a disk of 4 MB that holds nothing but the trail's folder."""

import os
from contextlib import suppress
from pathlib import Path

from yb_extract.cli.app import main

SIZE_BYTES = 4_000_000


def statvfs(folder):
    free = SIZE_BYTES
    for path in Path(folder).iterdir():
        with suppress(FileNotFoundError):
            free -= path.stat().st_size
    return os.statvfs_result((1, 1, SIZE_BYTES, max(0, free), max(0, free), 0, 0, 0, 0, 255))


os.statvfs = statvfs
main()
