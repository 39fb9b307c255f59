"""The gflag pages of a T-Server's and a Master's web server."""

import asyncio
import contextlib
import json


async def serve_flag_page(node, role, reader, writer):
    hung_up = contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
    with contextlib.closing(writer), hung_up:
        request = (await reader.readuntil(b"\r\n\r\n")).split()
        await node.running.wait()
        status, content_type, body = _page(node.flags[role], request[1] if len(request) > 1 else b"")
        headers = f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\nConnection: close"
        writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body)
        await writer.drain()


def _page(flags, path):
    values = sorted(flags.values.items())
    if path == b"/api/v1/varz":
        listed = [
            {"name": name, "value": value, "type": "Custom" if name in flags.customised else "Default"}
            for name, value in values
        ]
        return "200 OK", "application/json", json.dumps({"flags": listed}).encode()
    if path.startswith(b"/varz?raw"):
        return "200 OK", "text/plain", "".join(f"--{name}={value}\n" for name, value in values).encode()
    return "404 Not Found", "text/plain", b"No handler for this URI\n"
