"""On the proxy's path in these tests: on SIGUSR1 it writes what the process still holds to $PROBE_FILE."""

import asyncio
import gc
import json
import os
import signal
import sys
from pathlib import Path


def report(*_):
    gc.collect()
    held = {
        "tasks": len(asyncio.all_tasks()),
        "exchanges": sum(type(one).__name__ in ("Exchange", "Streaming") for one in gc.get_objects()),
        "blocks": sys.getallocatedblocks(),
    }
    draft = Path(os.environ["PROBE_FILE"] + ".draft")
    draft.write_text(json.dumps(held))
    draft.replace(os.environ["PROBE_FILE"])


signal.signal(signal.SIGUSR1, report)
