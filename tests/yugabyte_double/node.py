"""One node: a YSQL port, two HTTP ports, and the ways in which it can fail."""

import asyncio
import functools
import socket

from . import wire
from .flag_pages import serve_flag_page
from .profiles import ROLES, Flags
from .session import Session


def reserve(host, port):
    """A bound socket that does not listen: connections are refused, and the port stays ours."""
    reserved = socket.socket()
    try:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((host, port))
    except OSError:
        reserved.close()
        raise
    return reserved


class Node:
    def __init__(self, cluster, index, sockets):
        self.cluster = cluster
        self.index = index
        self.host, self.port = sockets["ysql"].getsockname()
        self.ports = {service: bound.getsockname()[1] for service, bound in sockets.items()}
        self.flags = {role: Flags(cluster.release) for role in ROLES}
        self.sessions = set()
        self.streams = set()
        self.peak_walsenders = 0
        self.running = asyncio.Event()
        self.is_alive = False
        self._reserved = sockets
        self._servers = {}

    @property
    def walsenders(self):
        return len(self.streams)

    def add_stream(self, walsender):
        self.streams.add(walsender)
        self.peak_walsenders = max(self.peak_walsenders, self.walsenders)

    async def revive(self):
        self.is_alive = True
        self.running.set()
        await self.update_listeners()

    async def kill(self):
        self.is_alive = False
        await self.update_listeners()
        for session in self.sessions:
            session.abort()
        while self.sessions or self.streams:
            await asyncio.sleep(0)

    async def close(self):
        await self.kill()
        for reserved in self._reserved.values():
            reserved.close()

    async def update_listeners(self):
        for service, port in self.ports.items():
            is_wanted = self.is_alive and (service == "ysql" or self.cluster.switches.http_pages)
            if is_wanted and service not in self._servers:
                serve = functools.partial(self._serve, service)
                bound = self._reserved.pop(service)
                self._servers[service] = await asyncio.start_server(serve, sock=bound, limit=wire.READ_BYTES)
            elif not is_wanted and service in self._servers:
                self._servers.pop(service).close()
                self._reserved[service] = reserve(self.host, port)

    async def _serve(self, service, reader, writer):
        if not self.is_alive:
            writer.transport.abort()
        elif service != "ysql":
            await serve_flag_page(self, service, reader, writer)
        else:
            # asyncio does this only for sockets that it made itself.
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            session = Session(self, reader, writer)
            self.sessions.add(session)
            try:
                await session.run()
            finally:
                self.sessions.discard(session)
