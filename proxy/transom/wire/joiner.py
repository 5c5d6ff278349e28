"""Joining the rounds of a request into the one reply that the client sees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from transom.errors import EmptyAnswer, Problem
from transom.history.items import Call, Item, open_calls
from transom.history.steps import Usage
from transom.window.inputs import NO_TEXT, Reply
from transom.wire.bill import Bill
from transom.wire.codec import Json, as_text, decode, encode, objects, parse_object
from transom.wire.copies import Copies
from transom.wire.framing import Events
from transom.wire.request import Request

_OVERFLOW_FINISHES = ("model_context_window_exceeded", "context_length_exceeded", "model_length")
_LENGTH_FINISHES = ("length", "max_tokens", "max_output_tokens", *_OVERFLOW_FINISHES)
# Providers keep adding ways in which a reply can break off, so the normal endings are listed. Some servers name none.
_NORMAL_FINISHES = (
    *("", "stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
)


class Joiner(ABC):
    """For each round: `begin`, then `feed` or `take`, then `close`. After the last one, `finish`.

    Events are held back until one of them is output, so that a joiner that has not `spoken` can be thrown away.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.api = request.api
        self.spoken = False
        self.streaming = request.params.stream
        self.shown: list[Json] = []
        """What the client has been given, or will be, in the API's own form."""
        self._is_open = False
        """The client has been sent a part of a stream."""
        self._held: list[bytes] = []
        self._out: list[bytes] = []
        self.begin(())

    def begin(self, hidden: tuple[str, ...], copies: Copies | None = None) -> None:
        self.hidden, self._copies = hidden, copies
        self.done = False
        """The upstream has said all that it will."""
        self.complete = False
        self.spoke_this_round = False
        self.error: bytes | None = None
        """An error that came inside a 200."""
        self.body = b""
        self.usage: Json = {}
        """This round's, as the upstream reported it."""
        self.altered = False
        """The client gets something other than this round as it came."""
        self._error_events: list[bytes] = []
        self._dropped: tuple[Call, ...] = ()
        self._events = Events(self.api.framing)

    def feed(self, chunk: bytes) -> bytes:
        self._feed(chunk)
        return self._flush()

    def _feed(self, chunk: bytes) -> None:
        self.streaming = True
        framing = self.api.framing
        for event in self._events.feed(chunk):
            if not self.done and (data := framing.data_of(event)):
                if data == b"[DONE]":
                    self.done, self.complete = True, self.complete or self._needs_no_finish()
                else:
                    self._event(event + framing.separator, _object(data))

    def take(self, body: bytes) -> None:
        """Some servers answer a round in one piece though a stream was asked for. The client still gets a stream."""
        self.streaming, self.body = self._is_open, body
        answer = _object(body) if body.strip() else {}
        if answer.get("error"):
            self.error = body
        elif not answer or answer.get("choices", True) in (None, []):
            raise EmptyAnswer
        elif self._is_open or self.request.params.stream:
            self._check(answer)
            for event in self._as_events(answer):
                self._feed(self.api.framing.frame(event))
        else:
            self._check(answer)
            self._whole(answer)
        self.done = self.complete = True

    def close(self, last: bool) -> tuple[Reply, bytes]:
        """With `last`, hidden calls are dropped rather than run."""
        self._last = self._close(last)
        return self._last, self._flush()

    def finish(self, bill: Bill | None) -> bytes:
        """`bill` goes into the usage if there was more than one upstream call."""
        self._release()
        end = self._finish(bill)
        return self._flush() + end

    def refused(self) -> bytes:
        """The error inside a 200, as it came."""
        self._release()
        return (
            self._flush() + (b"".join(self._error_events) or self.failure(self.body)) if self.streaming else self.body
        )

    def heartbeat(self) -> bytes:
        self.streaming = True
        self._release()
        self._heartbeat()
        return self._flush()

    def failure(self, body: bytes) -> bytes:
        """The event that ends a broken stream, from an error's body."""
        text = body.decode(errors="replace")
        error = parse_object(text) or {}
        if not self.api.is_error(error):
            error = self.api.error(Problem(502, "upstream_error", text[:2000]))
        return self._failure(error)

    def echoes(self) -> list[Sequence[Item]]:
        """The reply as the client will send it back; several if it may choose."""
        echoes = self._echoes()
        if len(echoes) == 1 and not self.altered and all(item.text != NO_TEXT for item in self._last.items):
            return [self._last.items]
        return [list(map(self._item, messages)) for messages in echoes]

    @property
    def emptied(self) -> bool:
        """The reply was nothing but a copy. Servers refuse the empty message that the client will send back."""
        return self._copied and not (self._last.text.strip() or self._last.calls) and len(self._echoes()) == 1

    @property
    def _copied(self) -> bool:
        return bool(self._copies and self._copies.found)

    def _take_copies_out(self, holder: Json, name: str = "text") -> bool:
        """From a field that holds a whole text. Returns whether it has changed."""
        if self._copies and isinstance(text := holder.get(name), str):
            holder[name] = self._copies.without(text)
            return len(holder[name]) < len(text)
        return False

    def _needs_no_finish(self) -> bool:
        return False

    def _echoes(self) -> list[list[Json]]:
        return [self.shown]

    @abstractmethod
    def _failure(self, error: Json) -> bytes: ...

    @abstractmethod
    def _event(self, raw: bytes, event: Json) -> None: ...

    @abstractmethod
    def _check(self, answer: Json) -> None:
        """Raises Problem if a whole answer is not in this API's form."""

    @abstractmethod
    def _as_events(self, answer: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self, answer: Json) -> None: ...

    @abstractmethod
    def _close(self, last: bool) -> Reply: ...

    @abstractmethod
    def _finish(self, bill: Bill | None) -> bytes: ...

    @abstractmethod
    def _heartbeat(self) -> None: ...

    def _emit(self, data: bytes, output: bool = True) -> None:
        if output and not self.spoken:
            self._release()
        if self.spoken:
            self.spoke_this_round |= output
            self._out.append(data)
        else:
            self._held.append(data)

    def _refuse(self, raw: bytes, event: Json, done: bool = True) -> None:
        self.error, self.done = self.error or encode(event), done
        self._error_events.append(raw)

    def _unrun(self, calls: Sequence[Call], cut_off: bool, last: bool) -> set[int]:
        """The positions of the hidden calls that are not to be run."""
        hidden = {position for position, call in enumerate(calls) if call.name in self.hidden}
        if not last and hidden:
            hidden &= {len(calls) - 1} if cut_off and parse_object(calls[-1].arguments) is None else set()
        self._dropped = tuple(calls[position] for position in hidden)
        return hidden

    def _reply(self, messages: list[Json], usage: Usage | None, finish: object) -> Reply:
        items = tuple(map(self._item, messages))
        calls = open_calls(items)
        goes_on = bool(calls) and all(call.name in self.hidden for call in calls)
        return Reply(
            messages,
            items,
            calls,
            usage,
            goes_on,
            usage,
            self._dropped,
            finish in _LENGTH_FINISHES,
            finish in _OVERFLOW_FINISHES,
            as_text(finish).lower() in _NORMAL_FINISHES and not any(map(_refuses, messages)),
        )

    def _item(self, message: Json) -> Item:
        try:
            return self.api.item(message)
        except ValueError:
            raise unreadable(encode(message)) from None

    def _release(self) -> None:
        self.spoken, self._is_open = True, self._is_open or self.streaming
        self._out += self._held
        self._held = []

    def _flush(self) -> bytes:
        out, self._out = self._out, []
        return b"".join(out)


def unreadable(data: bytes) -> Problem:
    shown = data[:200].decode(errors="replace")
    return Problem(502, "bad_upstream_response", f"The upstream's answer is not in this API's format: {shown!r}")


def _refuses(message: Json) -> bool:
    """OpenAI marks a refusal in the message or in one of its parts, and gives it a normal finish."""
    parts = objects(message.get("content"))
    return bool(message.get("refusal") or (parts and any(part.get("refusal") for part in parts)))


def _object(data: bytes) -> Json:
    try:
        value = decode(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise unreadable(data)
    return value
