"""Loopback stand-ins for what lies between Transom and an upstream: a TLS front and a forward proxy."""

import asyncio
import ssl
import subprocess
import threading
from contextlib import suppress


def make_certificate(path):
    """One PEM file with a key and a self-signed certificate for 127.0.0.1 and models.test."""
    key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"
    names = "-subj", f"/CN={path.name}", "-addext", "subjectAltName=IP:127.0.0.1,DNS:models.test"
    path.write_bytes(subprocess.run(["openssl", "req", "-x509", *key, *names], capture_output=True, check=True).stdout)
    return path


class Relay:
    """Joins each connection to one loopback port. With `tunnels` it first answers a CONNECT, kept in `heads`."""

    def __init__(self, target, certificate=None, tunnels=False):
        self.heads, self._target, self._tunnels, self._tls = [], target, tunnels, None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificate)

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)], daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._done = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._join, "127.0.0.1", 0, ssl=self._tls)
        self.port = server.sockets[0].getsockname()[1]
        started.set()
        await self._done.wait()
        server.close()

    async def _join(self, reader, writer):
        if self._tunnels:
            self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        with suppress(asyncio.CancelledError, OSError):
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
