"""The demo's conversation: an agent repairs a shop's import jobs, and is asked at the end about its first result."""

import json
import random
import re
from collections.abc import Iterator

from transom.replay.model import asks_for_handoff, newest_text
from transom.wire.codec import Json
from transom.wire.request import Request

QUESTION = "Before we finish: which snapshot did you take at the start?"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "shell",
            "description": "Run a command in the repository.",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
        },
    }
]
_JOBS = ("orders", "refunds", "stock", "prices", "invoices", "couriers", "coupons", "reviews", "taxes", "payouts")
_COLUMNS = ("created_at", "updated_at", "paid_at", "shipped_at", "expires_at", "checked_at", "closed_at")
_SNAPSHOT = re.compile(r"snap-[0-9a-f]{8}")


class DemoScript:
    """Plays the model. `messages` is the whole conversation, as a client would have saved it."""

    def __init__(self) -> None:
        self._random = random.Random(7)
        self._noted = False
        self.messages = list(self._conversation())

    def reply(self, request: Request, at: int, window: int) -> list[Json]:
        """The answer to an upstream request, while the client's history ends before `at`."""
        newest = newest_text(request)
        if asks_for_handoff(request):
            return [_says(self._handoff(at))]
        if at == len(self.messages):
            if QUESTION in newest and not request.history[len(request.history) - 1].results:
                return [self._calls("context_history", query="snapshot created")]
            found = _SNAPSHOT.search(newest)
            return [_says(f"It was {found[0]}." if found else "I cannot find it.")]
        if not self._noted:
            self._noted, text = True, "Store every timestamp in UTC.\nLeave migrations/ alone."
            return [self._calls("context_notes", action="write", name="rules", text=text)]
        # Like a real model, it acts on some reminders and misses others.
        if newest.endswith(("</context_fallback>", "</context_reminder>")) and window % 3 == 1:
            return [self._calls("new_context_window", handoff=self._handoff(at))]
        return [self.messages[at]]

    def _handoff(self, at: int) -> str:
        said = [message["content"] or "" for message in self.messages[:at] if message["role"] == "assistant"]
        done = [job for job in _JOBS if _finished(job) in said]
        rest = [job for job in _JOBS if job not in done]
        return (
            "Facts: each job parses local times and stores them as they are. The fix is to_utc() from jobs/clock.py.\n"
            f"Done: {', '.join(done) or 'the snapshot'}.\n"
            f"Next: {f'jobs/{rest[0]}.py, then its tests' if rest else 'report to the user'}."
        )

    def _conversation(self) -> Iterator[Json]:
        yield {"role": "system", "content": "You are a coding agent in a shop's repository. Work in small steps."}
        task = "Our import jobs store local times. Take a database snapshot, then move them to UTC, one job at a time."
        yield {"role": "user", "content": f"{task} Leave migrations/ alone."}
        yield from self._runs("db snapshot", f"Snapshot created: snap-{self._random.getrandbits(32):08x} (412 MB)")
        for job in _JOBS:
            yield from self._runs(f"cat jobs/{job}.py", self._source(job))
            yield from self._runs(f"pytest -v tests/test_{job}.py", self._tests(job, failing=True))
            for column in self._random.sample(_COLUMNS, 3):
                yield from self._runs(f"grep -n {column} logs/{job}.log", self._log(job, column))
                yield from self._runs(f"sed -i '/{column}/s/parse(/to_utc(/' jobs/{job}.py", "")
            yield from self._runs(f"pytest -v tests/test_{job}.py", self._tests(job, failing=False))
            yield _says(_finished(job))
            yield {"role": "user", "content": QUESTION if job == _JOBS[-1] else "Good. Go on with the next job."}

    def _runs(self, command: str, output: str) -> Iterator[Json]:
        call = self._calls("shell", command=command)
        yield call
        yield {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": output or "(no output)"}

    def _calls(self, tool: str, /, **arguments: str) -> Json:
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{self._random.getrandbits(96):024x}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    def _source(self, job: str) -> str:
        columns = self._random.choices(_COLUMNS, k=self._random.randint(30, 70))
        return "\n".join(
            f"def read_{job}_{number}(row):\n    return Record(id=row['id'], {column}=parse(row['{column}']))\n"
            for number, column in enumerate(columns)
        )

    def _tests(self, job: str, failing: bool) -> str:
        verdicts = self._random.choices(["PASSED", "FAILED: off by 3600 s"], [3, failing], k=50)
        return "\n".join(f"tests/test_{job}.py::test_row_{number} {verdict}" for number, verdict in enumerate(verdicts))

    def _log(self, job: str, column: str) -> str:
        rows = sorted(self._random.sample(range(9000), self._random.randint(20, 70)))
        return "\n".join(f"{row}: WARNING {job}.{column} has no time zone in row {row * 7}" for row in rows)


def _says(text: str) -> Json:
    return {"role": "assistant", "content": text}


def _finished(job: str) -> str:
    return f"The {job} job now stores UTC, and its tests pass."
