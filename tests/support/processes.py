"""Starts the product's processes by forking one that has imported it, since imports are most of their cost.

A forked command has its own id, signals, streams and exit status, and runs from `__main__` like any other.
"""

import atexit
import gc
import importlib
import json
import logging
import os
import pkgutil
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

PROJECT = Path(__file__).parents[2]
FRESH = {"TEST_FRESH_PROCESSES": "1"}
"""The environment that asks for a new interpreter, as a test of memory or of imports must."""
_READ_EARLY = ("PYTHON", "LANG", "LC_", "TZ", "TMPDIR")
_NUMBER = struct.Struct("i")
_one_request_at_a_time = threading.Lock()


def start_module(module, arguments, *, stdin, stdout, stderr, env=None, cwd=None):
    """Like `Popen` of `python -m`, with `env` added to the environment."""
    arguments, environment = list(map(str, arguments)), os.environ | (env or {})
    is_asked_for = FRESH.items() <= environment.items()
    if is_asked_for or sys.platform != "linux" or any(name.startswith(_READ_EARLY) for name in env or ()):
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        command = [sys.executable, "-m", module, *arguments]
        return subprocess.Popen(command, env=environment, cwd=cwd, **streams)
    request = json.dumps([module, arguments, environment, str(cwd or Path.cwd())]).encode()
    reports, their_end = socket.socketpair()
    with their_end, _one_request_at_a_time:
        descriptors = [file.fileno() for file in (stdin, stdout, stderr, their_end)]
        socket.send_fds(_server()[0], [request], descriptors)
    return Forked(reports, arguments)


class Forked:
    def __init__(self, reports, arguments):
        self._reports, self.args, self.returncode = reports, arguments, None
        self.pid = self._report()

    def _report(self):
        return _NUMBER.unpack(self._reports.recv(_NUMBER.size))[0]

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = self._report()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """It ends when this process does, and its socket closes."""
    requests, their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with their_end:
        command = [sys.executable, "-m", __name__]
        return requests, subprocess.Popen(command, stdin=their_end, stdout=subprocess.DEVNULL, cwd=PROJECT)


def _import_the_product():
    for module in pkgutil.walk_packages([str(PROJECT / "yb_extract")], "yb_extract."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    gc.freeze()


def _serve():
    """Returns in each command's process, with its request."""
    requests = socket.socket(fileno=os.dup(0))
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 18, 4)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            sys.exit()
        if os.fork() == 0:
            requests.close()
            *streams, reports = descriptors
            if pid := os.fork():
                _report_on(pid, reports)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
        for descriptor in descriptors:
            os.close(descriptor)
        if requests.fileno() < 0:
            return json.loads(request)


def _report_on(pid, reports):
    try:
        os.write(reports, _NUMBER.pack(pid))
        os.write(reports, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def _run(module, arguments, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv[1:] = arguments
    status = [1]
    atexit.register(_leave, status)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        sys.exit(0)
    except SystemExit as ending:
        status[0] = ending.code or 0
        raise


def _leave(status):
    """Taking the interpreter apart would copy every page that it shares."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status[0] if isinstance(status[0], int) else 1)


if __name__ == "__main__":
    _import_the_product()
    _run(*_serve())
