"""`yb-extract` on a disk that is full for every file while the file $FULL exists."""

import errno
import os
from pathlib import Path

from yb_extract.cli.app import main

FULL = Path(os.environ["FULL"])
real_pwrite = os.pwrite


def pwrite(descriptor, data, offset):
    if FULL.exists():
        real_pwrite(descriptor, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return real_pwrite(descriptor, data, offset)


os.pwrite = pwrite
main()
