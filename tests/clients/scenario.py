"""The one job that every client does: three requests by the user, and a different kind of rollover in each."""

import json

from tests.harness import Call, Reply, words

PROMPTS = ["Survey the files in order.", "Carry on with the survey.", "Finish, and tell me the password."]
ANSWERS = [json.dumps({"answer": text}) for text in ("First part done.", "Second part done.", "It is marzipan.")]
NOTE = "The survey began at the first file."
FACT = "The password is marzipan."
FILES = 80


def write_files(folder, window):
    for n in range(FILES):
        lines = [words(50, seed=n * 1000 + line) for line in range(window // 600)]
        (folder / f"file{n}.txt").write_text("\n".join([FACT if n == 0 else f"File {n}.", *lines]))


def asks_for_title(request):
    """A side request that opencode makes under the session's own header."""
    return "You are a title generator" in request.messages[0].text


class Scenario:
    """A script for the upstream's model. `read` makes the client's own call that reads a file."""

    def __init__(self, read):
        self.calls = []  # those that the client is meant to get
        self.replies = []  # each with the request that it answered
        self.recalled = {}
        self._read, self._request, self._moves = read, None, self._play()

    def __call__(self, request):
        if asks_for_title(request):
            return Reply("A survey")
        self._request = request
        reply = next(self._moves, Reply("The script has ended."))
        self.replies.append((request, reply))
        return reply

    def _play(self):
        yield self._reply(Call("context_notes", {"action": "write", "name": "start", "text": NOTE}))
        yield from self._hidden_and_mixed()
        window = self._request.window
        while self._request.window == window:  # deaf to the reminder, so that Transom forces the rollover
            yield self._reply(self._file())
        yield from self._hidden_and_mixed()
        yield Reply(ANSWERS[0])

        yield from self._until_reminded()
        yield self._reply(Call("new_context_window", {"handoff": "Asked for alone."}))
        yield from self._hidden_and_mixed()
        yield Reply(ANSWERS[1])

        yield from self._until_reminded()
        yield self._reply(Call("new_context_window", {"handoff": "Asked for beside a call."}), self._file())
        yield self._reply(Call("context_notes", {"action": "read", "name": "start"}), self._file())
        self.recalled[NOTE] = self._request.results[0].text
        yield self._reply(Call("context_history", {"query": "password marzipan"}))
        self.recalled[FACT] = self._request.results[0].text
        yield self._reply(self._file())
        yield Reply(ANSWERS[2])

    def _hidden_and_mixed(self):
        yield self._reply(Call("get_context_remaining"))
        yield self._reply(self._file(), Call("get_context_remaining"), self._file())

    def _until_reminded(self):
        while not self._request.fragments("context_reminder"):
            yield self._reply(self._file())

    def _file(self):
        self.calls.append(self._read(f"file{len(self.calls)}.txt"))
        return self.calls[-1]

    def _reply(self, *calls):
        # A model that is held to a response format writes no prose beside a call that the client gets.
        silent = "response_format" in self._request.body and any(call in self.calls for call in calls)
        return Reply("" if silent else "One moment. ", calls, reasoning=f"{len(self.calls)} files so far.")
