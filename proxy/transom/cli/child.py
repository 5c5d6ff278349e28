"""The command of `transom run`, and the proxy that lives as long as it does."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from typer import Exit

from transom.cli.switch import switch
from transom.cli.terminal import plain
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.launcher.prepare import prepare
from transom.server.observer import set_up_logging
from transom.server.process import address_of, listen, open_server, tune_process

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


class Ending(NamedTuple):
    status: int
    """It is the command's status as a shell gives it."""
    resume: list[str] | None
    """This command resumes the client's session."""
    compacts_at: int | None
    """The client shortens its own history at this many tokens."""


def open_log(path: Path | None) -> IO[str]:
    try:
        log = path.open("a+", 1, "utf-8") if path else tempfile.TemporaryFile("w+", 1, "utf-8")  # noqa: SIM115
    except OSError as error:
        raise SetupError(f"--log: cannot write to {path}: {error.strerror or 'it is not a file'}.") from None
    return log


def run_beside_proxy(settings: Settings, command: list[str], environment: Mapping[str, str], log: IO[str]) -> Ending:
    terminal = sys.stderr

    async def main() -> int:
        loop = asyncio.get_running_loop()
        async with open_server(settings, partial(switch, settings, launch.providers.ways, launch.on_request)) as server:

            def pass_on(number: int) -> None:
                if child.poll() is None and not _reached_the_command(number):
                    child.send_signal(number)

            for number in [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]:
                # Under nohup, the command must go on ignoring a hang-up.
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda number, _: loop.call_soon_threadsafe(pass_on, number))
            print(f"transom: {plain(launch.first_line)}", file=terminal, flush=True)
            try:
                # Descriptors that the user's shell opened are the command's. Python's own are not inherited.
                child = subprocess.Popen(launch.command, env=_unproxied(launch.variables), close_fds=False)
            except OSError as error:
                print(f"transom: cannot run {plain(command[0])}: {error.strerror}.", file=terminal)
                raise Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
            tune_process()
            serving = asyncio.create_task(server.serve([listener]))
            status = await asyncio.to_thread(child.wait)
            server.stop()
            await serving
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
        return status if status >= 0 else 128 - status

    with (
        listen(settings.config.server.host, 0) as listener,
        tempfile.TemporaryDirectory(prefix="transom-") as folder,
        redirect_stderr(log),
    ):
        launch = prepare(command, environment, settings.config, address_of(listener), Path(folder))
        settings = replace(settings, config=launch.config)
        set_up_logging(settings.config.server.log_level)
        status = asyncio.run(main())
        return Ending(status, launch.resume, launch.compacts_at)


def _unproxied(environment: Mapping[str, str]) -> dict[str, str]:
    variables = dict(environment)
    if any(value and name.lower() in ("http_proxy", "all_proxy", "https_proxy") for name, value in environment.items()):
        for name in ("no_proxy", "NO_PROXY"):
            exempt = environment.get(name) or environment.get(name.swapcase())
            variables[name] = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1", "localhost")))
    return variables


def _reached_the_command(number: int) -> bool:
    """A terminal sends Ctrl-C to all of its foreground group, and many agents quit on a second one."""
    if signal.Signals(number).name not in _FROM_THE_KEYBOARD:
        return False
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
