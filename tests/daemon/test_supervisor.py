"""The supervisor, with a program that does nothing but end its sessions."""

import asyncio
import gc
import weakref
from contextlib import nullcontext

from yb_extract.daemon.monitoring.status import Status
from yb_extract.daemon.state_folder import StateFolder
from yb_extract.daemon.supervisor import Restart, Supervisor


class Session:
    def __init__(self):
        self.task = self


class Program:
    locked = staticmethod(nullcontext)

    def __init__(self, folder):
        self.folder, self.sessions, self.alive = folder, weakref.WeakSet(), []

    def first_status(self):
        return Status("EXT1")

    def describe(self, _status):
        return False

    async def run_session(self, _interrupted):
        self.alive.append(len(self.sessions))
        self.sessions.add(Session())
        if len(self.alive) < 3:
            raise Restart("a test")

    async def finish(self):
        pass


def test_an_ended_session_is_freed_before_the_next_begins(tmp_path):
    program = Program(StateFolder(tmp_path))
    gc.disable()
    try:
        asyncio.run(Supervisor(program, lambda _: None).run(until_caught_up=True))
    finally:
        gc.enable()
    assert program.alive == [0, 0, 0]
