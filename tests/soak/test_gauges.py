import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.soak.gauges import Gauges


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("leak", ["memory", "files"])
def test_a_leak_is_not_flat(leak):
    gauges, kept = Gauges(), []
    with ExitStack() as files:
        for _ in range(8):
            kept.append(
                b"x" * 40_000_000 if leak == "memory" else files.enter_context(Path(os.devnull).open())
            )
            gauges.sample(os.getpid())
    assert not gauges.are_flat
