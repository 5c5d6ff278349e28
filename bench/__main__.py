"""Measures Transom beside a byte passthrough and the peers that `make bench-peers` installs. Linux only."""

import argparse
import asyncio
import os
import platform
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import uvloop

from bench import archive, capacity, cold, doors, endurance, features, rewritten, streams, turns
from bench.contenders import PEERS, Invalid, Stage
from bench.traffic import APIS

PARTS = {
    "requests": turns.requests,
    "doors": doors.doors,
    "features": features.features,
    "chunks": streams.chunks,
    "restless": turns.restless,
    "rewritten": rewritten.rewritten,
    "restart": cold.restart,
    "beside": cold.beside,
    "scale": cold.scale,
    "startup": cold.startup,
    "streams": streams.open_streams,
    "conversations": capacity.live_conversations,
    "store": capacity.store,
    "archive": archive.archive,
    "memory": archive.memory,
    "endurance": endurance.endurance,
}
_PART_SECONDS = 1200


def read_options():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. Default: all.")
    for flag, choices, meaning in (
        ("--sizes", list(turns.LOADS), "tokens of history, in `requests` and `doors`"),
        ("--api", list(APIS), "a part that needs only one takes the first"),
        ("--stream", ["no", "yes"], "in `requests` and `doors`"),
        ("--order", ["first", "last"], "the history's place in the body, in `requests`"),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help=meaning)
    parser.add_argument("--times", type=int, choices=range(1, 101), default=1, metavar="N", help="N times the requests")
    parser.add_argument("--requests", type=int, default=200_000, metavar="N", help="in `endurance`")
    parser.add_argument("--no-peers", action="store_true", help="leave LiteLLM and Portkey out")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="write Transom's stacks there, with py-spy")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(PARTS)}")
    return options


def isolate():
    """Starts again in a network namespace that has only loopback, since the peers call out if they can."""
    if os.environ.get("BENCH_ISOLATED"):
        return
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit("bench: it needs Linux's `unshare` and `ip`.")
    user = ["--map-root-user"] if os.geteuid() else []
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
    os.execvpe("unshare", ["unshare", "--net", *user, *inside], os.environ | {"BENCH_ISOLATED": "1"})


async def run(options, folder):
    """Returns the parts that could not be measured. A missed target is a result, not a failure."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    peers = [] if options.no_peers else [name for name, program in PEERS.items() if program.exists()]
    print(f"# Benchmarks\n\n{os.cpu_count()} cores, Python {platform.python_version()}, a scripted upstream.")
    print(f"Peers: {', '.join(peers) or 'none'}. Load average at the start: {os.getloadavg()[0]:.1f}.")
    # Connections are given up sooner than any contender closes them.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3)) as http:
        stage, failed = Stage(folder, http, peers, options.profile), []
        with stage.exits:
            await stage.upstream.start()
            for name in dict.fromkeys(options.parts or PARTS):
                began = time.monotonic()
                try:
                    await asyncio.wait_for(PARTS[name](stage, options), _PART_SECONDS)
                except* (Invalid, aiohttp.ClientError, TimeoutError) as errors:
                    failed.append(name)
                    error = errors.exceptions[0]
                    print(f"\n**`{name}` failed.** {type(error).__name__}: {error}", flush=True)
                print(f"[{name}: {time.monotonic() - began:.0f} s]", file=sys.stderr)
    return failed


def main():
    options = read_options()
    isolate()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16_384), most))
    with TemporaryDirectory(prefix="transom-bench-") as folder:
        if failed := uvloop.run(run(options, Path(folder))):
            sys.exit(f"bench: {', '.join(failed)} failed.")


if __name__ == "__main__":
    main()
