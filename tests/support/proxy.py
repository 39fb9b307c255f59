"""A TCP proxy on loopback that a test can break."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, url):
        parts = urlsplit(url)
        self._upstream = parts.hostname, parts.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{parts.port}/", f":{self._listener.getsockname()[1]}/") + "?sslmode=disable"
        self._sockets, self._streams, self._swallowed = [], set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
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
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._forward, args=(client, *ends), daemon=True).start()

    def _forward(self, client, origin, destination):
        with suppress(OSError):
            while data := origin.recv(1 << 16):
                if b"START_REPLICATION" in data:
                    self._streams.add(client)
                if client not in self._swallowed:
                    destination.sendall(data)
        if client not in self._swallowed:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)
