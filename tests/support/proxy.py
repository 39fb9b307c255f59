"""A TCP proxy on loopback that can swallow or delay replication streams."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from urllib.parse import urlsplit

_COPY_BOTH_RESPONSE = b"W\0\0\0\7\0\0\0"


def _in_background(job, *arguments):
    threading.Thread(target=job, args=arguments, daemon=True).start()


class Proxy:
    def __init__(self, url, stream_delay_seconds=0):
        parts = urlsplit(url)
        self._upstream = parts.hostname, parts.port
        self._delay_seconds = stream_delay_seconds
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = url.replace(f":{parts.port}/", f":{port}/") + "?sslmode=disable"
        self._sockets, self._streams, self._swallowed = [], set(), set()
        self._late = SimpleQueue()
        _in_background(self._accept)
        _in_background(self._deliver_late)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._late.put(None)
        for connection in [self._listener, *self._sockets]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def swallow_streams(self):
        """The open replication connections go silent both ways, and neither end is ever closed."""
        self._swallowed |= self._streams

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._upstream)
                self._sockets += [client, server]
                for origin, destination in ((client, server), (server, client)):
                    origin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _in_background(self._forward, client, origin, destination)

    def _forward(self, client, origin, destination):
        with suppress(OSError):
            while data := origin.recv(1 << 18):
                if origin is client and b"START_REPLICATION" in data:
                    self._streams.add(client)
                if client in self._swallowed:
                    continue
                if self._delay_seconds and destination in self._streams and data != _COPY_BOTH_RESPONSE:
                    self._late.put((time.monotonic() + self._delay_seconds, destination, data))
                else:
                    destination.sendall(data)
        if client not in self._swallowed:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)

    def _deliver_late(self):
        for due, destination, data in iter(self._late.get, None):
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                destination.sendall(data)
