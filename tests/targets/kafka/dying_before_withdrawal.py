"""`yb-extract`, which is killed when it is about to withdraw hidden values from a topic."""

import os
import runpy
import signal

from yb_extract.targets.kafka.withdrawal import Withdrawal

if __name__ == "__main__":
    Withdrawal._withdraw = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    runpy.run_module("yb_extract", run_name="__main__")
