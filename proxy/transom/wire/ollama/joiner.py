"""Replies of Ollama's `/api/chat`. A whole answer has the form of a stream's last line."""

from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from transom.history.steps import Usage
from transom.window.inputs import NO_TEXT, Reply
from transom.wire.bill import Bill
from transom.wire.codec import Json, as_count, as_object, as_text, encode, objects
from transom.wire.copies import Copies, Sieve
from transom.wire.framing import NDJSON
from transom.wire.joiner import Joiner, unreadable
from transom.wire.request import Request

_OUTPUT = ("content", "thinking", "tool_calls")


class _Draft:
    """One message, put together from its pieces."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.thinking: list[str] = []
        self.calls: list[Json] = []

    def add(self, piece: Json) -> None:
        self.content.append(as_text(piece.get("content")))
        self.thinking.append(as_text(piece.get("thinking")))
        self.calls += objects(piece.get("tool_calls"))

    def message(self) -> Json:
        optional = {"thinking": "".join(self.thinking), "tool_calls": self.calls}
        present = {name: value for name, value in optional.items() if value}
        return {"role": "assistant", "content": "".join(self.content), **present}


class OllamaJoiner(Joiner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._told = _Draft()
        """What the client gets of all the rounds."""
        self._rounds = 0

    def begin(self, hidden: tuple[str, ...], copies: Copies | None = None) -> None:
        super().begin(hidden, copies)
        self._said = _Draft()
        """What the model has said in this round."""
        self._sieve = Sieve(copies) if copies else None
        self._ending: Json = {}
        """The last line, which the client gets only from the last round."""

    def _failure(self, error: Json) -> bytes:
        return NDJSON.frame(error)

    def _event(self, raw: bytes, event: Json) -> None:
        if event.get("error"):
            self._refuse(raw, event)
            return
        piece = as_object(event.get("message"))
        is_last = bool(event.get("done"))
        shown = self._take_in(piece, is_last)
        is_output = any(shown.get(name) for name in _OUTPUT)
        if is_last:
            # The last line may hold output too, which must not wait for the last round.
            logprobs = {"logprobs": event.pop("logprobs")} if event.get("logprobs") else {}
            if is_output or logprobs:
                self._emit(self._line(shown, logprobs), is_output)
            rest = {name: value for name, value in piece.items() if name not in _OUTPUT}
            self._end({**event, "message": {"role": "assistant", **rest, "content": ""}})
        elif shown == piece:
            self._emit(raw, is_output)
        elif is_output:
            self._emit(NDJSON.frame({**event, "message": shown}))

    def _check(self, answer: Json) -> None:
        if not isinstance(answer.get("message"), dict):
            raise unreadable(self.body)

    def _as_events(self, answer: Json) -> Iterator[Json]:
        yield {**answer, "done": True}

    def _whole(self, answer: Json) -> None:
        self._take_in(answer["message"], ended=True)
        self._end(answer)

    def _take_in(self, piece: Json, ended: bool) -> Json:
        """Returns the piece without copies of Transom's texts, and without the calls of its tools."""
        shown = dict(piece)
        if self._sieve:
            shown["content"] = self._sieve.feed(as_text(piece.get("content")), ended)
        self._said.add(shown)
        calls = objects(piece.get("tool_calls"))
        if calls and any(map(self._is_hidden, self._said.calls)):
            theirs = [call for call in calls if not self._is_hidden(call)]
            shown["tool_calls"] = [_numbered(call, n) for n, call in enumerate(theirs, len(self._told.calls))]
            if not theirs:
                del shown["tool_calls"]
        self._told.add(shown)
        return shown

    def _is_hidden(self, call: Json) -> bool:
        return as_object(call.get("function")).get("name") in self.hidden

    def _end(self, ending: Json) -> None:
        self._ending = ending
        self.usage = {name: value for name, value in ending.items() if name.endswith(("_count", "_duration"))}
        self.done = self.complete = True

    def _close(self, last: bool) -> Reply:
        self._rounds += 1
        self.altered = self._rounds > 1 or self._copied or any(map(self._is_hidden, self._said.calls))
        self.shown = [self._told.message()]
        self.spoken |= not self.streaming and bool(self.shown[0]["content"])
        # Ollama sends a call only once it is whole, so none is cut off.
        unrun = self._unrun(self._item(self._said.message()).calls, False, last)
        self._said.calls = [call for n, call in enumerate(self._said.calls) if n not in unrun]
        message = self._said.message()
        if not (message["content"] or self._said.calls):
            message["content"] = NO_TEXT
        usage = Usage(as_count(self.usage.get("prompt_eval_count")), 0, as_count(self.usage.get("eval_count")))
        reply = self._reply([message], usage if self.usage else None, self._ending.get("done_reason"))
        # Transom's own results name their calls by id, which some models' templates need.
        made = zip(reply.calls, self._said.calls, strict=True)
        return replace(reply, calls=tuple(replace(call, id=as_text(entry.get("id"))) for call, entry in made))

    def _finish(self, bill: Bill | None) -> bytes:
        ending = self._ending | bill.usage(self.usage) if bill else self._ending
        if self.streaming:
            return NDJSON.frame(ending)
        if not (self.altered or bill):
            return self.body
        rest = {name: value for name, value in ending["message"].items() if name not in _OUTPUT}
        return encode({**ending, "message": {**rest, **self.shown[0]}})

    def _heartbeat(self) -> None:
        """Ollama's clients read every line as JSON, so a heartbeat is a piece with no text."""
        self._emit(self._line({"role": "assistant", "content": ""}, {}), output=False)

    def _line(self, piece: Json, more: Json) -> bytes:
        envelope = {"model": self.request.params.model, "created_at": datetime.now(UTC).isoformat()}
        return NDJSON.frame({**envelope, "message": piece, **more, "done": False})


def _numbered(call: Json, index: int) -> Json:
    return {**call, "function": {**as_object(call.get("function")), "index": index}}
