"""Listening, in one process or several."""

import asyncio
import ctypes
import errno
import gc
import logging
import multiprocessing
import os
import platform
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from transom.config import schema
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.server.app import App
from transom.server.connection import timed_protocol
from transom.server.guards import check_exposure
from transom.server.observer import set_up_logging
from transom.server.reload import prepare_reload

log = logging.getLogger("transom")

# A worker thread that reads a long history must hand the interpreter back at once when a small request needs it.
_SWITCH_SECONDS = 0.0001
_RESPAWN_SECONDS = 5
_M_ARENA_MAX = -8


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


class SignalFreeServer(uvicorn.Server):
    """A uvicorn server that installs no signal handlers."""

    def __init__(self, config: uvicorn.Config, app: App) -> None:
        super().__init__(config)
        self.app = app

    def stop(self, *_: object) -> None:
        """Lets open requests finish. A second call does not."""
        self.force_exit, self.should_exit = self.should_exit, True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _uvicorn_config(make_app: Callable[[], ASGIApp], settings: schema.Server) -> uvicorn.Config:
    return uvicorn.Config(
        make_app,
        factory=True,
        workers=settings.workers,
        http=cast(Any, partial(timed_protocol, settings.client_timeout)),
        ws="none",
        lifespan="on" if settings.workers > 1 else "off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients and load balancers keep an idle connection, so that they close it first.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=max(1, round(settings.drain_seconds)),
        # A worker that reads a very large body can be slow to answer its supervisor.
        timeout_worker_healthcheck=60,
    )


@asynccontextmanager
async def open_server(
    settings: Settings, front: Callable[[App], AbstractAsyncContextManager[ASGIApp]] = nullcontext
) -> AsyncIterator[SignalFreeServer]:
    _share_memory_pools()
    app = App(settings, os.environ)
    async with app.opened(), front(app) as outermost:
        yield SignalFreeServer(_uvicorn_config(lambda: outermost, settings.config.server), app)


def serve(read: Callable[[], Settings]) -> None:
    """`read` gives the settings, at the start and after each SIGHUP. Workers get it by pickling."""

    async def main() -> None:
        async with open_server(settings) as server:
            if options.workers == 1:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, server.stop)
                _reload_on_hang_up(server.app, read)
                _announce(settings, address_of(listener))
                await server.serve([listener])

    settings = read()
    options = settings.config.server
    check_exposure(settings.config)
    with listen(options.host, options.port) as listener:
        set_up_logging(options.log_level)
        # With several workers this only checks that the app can start.
        with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
            runner.run(main())
        if options.workers > 1:
            with tempfile.TemporaryDirectory(prefix="transom-metrics-") as folder:
                _Supervisor(settings, read, listener, Path(folder)).run()


def _reload_on_hang_up(app: App, read: Callable[[], Settings]) -> None:
    def hang_up() -> None:
        signal.raise_signal(signal.SIGTERM) if _has_lost_its_terminal() else app.reload(read)

    if sys.platform != "win32":
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGHUP, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(hang_up))


def _has_lost_its_terminal() -> bool:
    """Closing a terminal sends SIGHUP too, and must still end a server that logs to it."""
    try:
        os.get_terminal_size(2)
    except OSError as error:
        return error.errno in (errno.EIO, errno.ENXIO)
    return False


def _share_memory_pools() -> None:
    """glibc would reserve 64 MiB for each thread, which only that thread can use. Call it before any thread starts."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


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


def _announce(settings: Settings, address: str) -> None:
    tune_process()
    also = ", and Anthropic for Messages" if settings.config.names_no_upstream else ""
    log.info("Listening on %s/v1, and forwarding to %s%s", address, settings.config.upstream.base_url, also)


def _worker_app(settings: Settings, read: Callable[[], Settings], address: str, metrics_folder: Path) -> App:
    def orphaned(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        signal.raise_signal(signal.SIGTERM)

    _share_memory_pools()
    set_up_logging(settings.config.server.log_level)
    try:
        app = App(settings, os.environ, metrics_folder)
    except SetupError as error:
        log.error("A worker cannot start: %s", error)
        time.sleep(_RESPAWN_SECONDS)
        sys.exit(2)
    # A worker must not outlive a supervisor that was killed.
    if (parent := multiprocessing.parent_process()) and sys.platform != "win32":
        loop = asyncio.get_running_loop()
        loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
    _reload_on_hang_up(app, read)
    _announce(settings, address)
    return app


class _Supervisor(Multiprocess):
    def __init__(self, settings: Settings, read: Callable[[], Settings], listener: socket.socket, folder: Path) -> None:
        self._running, self._read = settings.config, read
        self._make_app = partial(_worker_app, read=read, address=address_of(listener), metrics_folder=folder)
        super().__init__(_uvicorn_config(partial(self._make_app, settings), settings.config.server), [listener])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)

    def _stop(self, *_: object) -> None:
        """uvicorn's own handler would go on accepting connections, and ignore a second signal."""
        self.sockets[0].close()
        for worker in multiprocessing.active_children() if self.should_exit.is_set() else ():
            worker.kill()
        self.should_exit.set()

    def handle_hup(self) -> None:
        """uvicorn's own would replace the workers, which loses their caches and ends long streams."""
        if _has_lost_its_terminal():
            self._stop()
        elif reload := prepare_reload(self._running, self._read, os.environ):
            # A worker that replaces a dead one must not bring a revoked key back. One that is too young to take the
            # signal dies of it, and is replaced like that.
            self._running, self.config.app = reload.settings.config, partial(self._make_app, reload.settings)
            for worker in multiprocessing.active_children():
                os.kill(cast(int, worker.pid), signal.SIGHUP)
