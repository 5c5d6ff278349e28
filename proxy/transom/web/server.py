"""Listening, in one process or several."""

import asyncio
import errno
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from multiprocessing.connection import wait
from types import FrameType

import uvicorn

from transom.config import schema
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.store.tables import open_tables
from transom.web.app import App
from transom.web.connection import connection_class
from transom.web.guards import check_exposure
from transom.web.observer import set_up_logging

log = logging.getLogger("transom")

# A worker thread that reads a long history must hand the interpreter back at once when a small request needs it.
_SWITCH_SECONDS = 0.0001
_RESPAWN_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is in use. Stop what is using it, or choose another --port."
            ) from None
        raise SetupError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Server(uvicorn.Server):
    """Leaves signals to its caller."""

    def __init__(self, app: App, settings: schema.Server) -> None:
        options = uvicorn.Config(
            app,
            http=connection_class(settings.client_timeout),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients and load balancers keep an idle connection, so that they close it first.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=max(1, round(settings.drain_seconds)),
        )
        super().__init__(options)
        self.app = app

    def stop(self, *_: object) -> None:
        """Lets open requests finish. A second call does not, except in a worker, which may get each signal twice."""
        self.force_exit = self.should_exit and multiprocessing.parent_process() is None
        self.should_exit = self.app.draining = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def open_server(settings: Settings) -> AsyncIterator[Server]:
    tables = await open_tables(settings.config.store)
    try:
        app = App(settings, os.environ, tables)
    except BaseException:
        await tables.database.close()
        raise
    app.services.keeper.start()
    try:
        yield Server(app, settings.config.server)
    finally:
        await app.close()


def serve(settings: Settings) -> None:
    server = settings.config.server
    check_exposure(settings.config)
    with listen(server.host, server.port) as listener:
        if sys.platform == "linux":
            # Closing a connection waits for what is unsent, so only the kernel can end one that is never read.
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(server.client_timeout * 1000), 2**31 - 1)
            )
        if server.workers == 1:
            _work(settings, listener)
        else:
            _supervise(settings, listener)


def tune_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    if sys.platform != "win32":
        import resource

        # Each open stream takes two descriptors, and the usual soft limit is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _work(settings: Settings, listener: socket.socket) -> None:
    async def main() -> None:
        async with open_server(settings) as server:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.stop)
            if parent := multiprocessing.parent_process():
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                _stop_with(parent.sentinel, server)
            tune_process()
            log.info("Listening on %s/v1, before %s", address_of(listener), settings.config.upstream.base_url)
            await server.serve([listener])

    set_up_logging(settings.config.server.log_level)
    with asyncio.Runner(loop_factory=uvicorn.Config(App, log_config=None).get_loop_factory()) as runner:
        runner.run(main())


def _work_for_supervisor(settings: Settings, listener: socket.socket) -> None:
    try:
        _work(settings, listener)
    except SetupError as error:
        log.error("A worker cannot start: %s", error)
        time.sleep(_RESPAWN_SECONDS)
        sys.exit(2)


def _stop_with(sentinel: int, server: Server) -> None:
    """A worker must not outlive a supervisor that was killed."""
    loop = asyncio.get_running_loop()

    def orphaned() -> None:
        loop.remove_reader(sentinel)
        server.stop()

    loop.add_reader(sentinel, orphaned)


def _supervise(settings: Settings, listener: socket.socket) -> None:
    async def check() -> None:
        async with open_server(settings):
            pass

    def spawn() -> multiprocessing.process.BaseProcess:
        worker = multiprocessing.get_context("spawn").Process(target=_work_for_supervisor, args=(settings, listener))
        worker.start()
        return worker

    def stop(_number: int, _frame: FrameType | None) -> None:
        listener.close()
        for worker in workers:
            (worker.kill if stopping else worker.terminate)()
        stopping.append(True)

    set_up_logging(settings.config.server.log_level)
    asyncio.run(check())
    stopping: list[bool] = []
    with tempfile.TemporaryDirectory(prefix="transom-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        workers = [spawn() for _ in range(settings.config.server.workers)]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        while workers:
            wait([worker.sentinel for worker in workers])
            for worker in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(worker)
                if not stopping:
                    log.error("A worker ended with status %s, and is replaced.", worker.exitcode)
                    workers.append(spawn())
