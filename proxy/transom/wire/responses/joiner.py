"""Replies of the Responses API."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from transom.history.items import Call, Role
from transom.history.steps import Usage
from transom.window.inputs import Reply
from transom.wire.bill import Bill, usage_of
from transom.wire.codec import Json, as_object, as_text, encode, objects
from transom.wire.copies import Copies, Sieve
from transom.wire.framing import frame
from transom.wire.joiner import Joiner, unreadable
from transom.wire.request import Request
from transom.wire.responses.events import events_of
from transom.wire.responses.items import as_input, kind_of

# A response repeats these from its request, where Transom may have changed them.
_REPEATED: Json = {"tools": [], "instructions": None, "tool_choice": "auto", "max_output_tokens": None}
_TEXT_DELTA = "response.output_text.delta"
_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")


class ResponsesJoiner(Joiner):
    def __init__(self, request: Request) -> None:
        self.id = ""
        """The id that the client knows."""
        self._announced: Json = {}
        self._sequence = 0
        self._told = 0
        super().__init__(request)

    def begin(self, hidden: tuple[str, ...], copies: Copies | None = None) -> None:
        super().begin(hidden, copies)
        self._opens = not self._announced
        self._numbers: dict[int | str, int | None] = {}
        """The client's index of each item, by the upstream's index and by its id. None if it is hidden."""
        self._latest: int | None = None
        self._finished: list[Json] = []
        self._silent: list[tuple[bytes, Json, str]] = []
        """The events of reasoning that has shown no text. They wait to see whether what follows is hidden."""
        self._ending: Json = {}
        self._response: Json = {}
        self._sieve: Sieve | None = None
        self._delta: Json = {}
        """The newest event that went through the sieve."""

    def as_history(self) -> list[Json]:
        """The reply as a later request in its chain will hold it."""
        items = list(map(as_input, self.shown))
        while items and kind_of(items[-1]) == "reasoning":
            items.pop()
        return items

    def _failure(self, error: Json) -> bytes:
        details = as_object(error.get("error"))
        event = {
            "type": "error",
            **{name: details.get(name) for name in ("code", "message", "param")},
            "error": details,
        }
        failed = {**self._announced, "status": "failed", "output": self.shown, "error": details}
        return self._numbered(event) + (
            self._numbered({"type": "response.failed", "response": failed}) if self.id else b""
        )

    def _event(self, raw: bytes, event: Json) -> None:
        kind = as_text(event.get("type"))
        if self._copies and kind == _TEXT_DELTA and isinstance(piece := event.get("delta"), str):
            self._sieve, self._delta = self._sieve or Sieve(self._copies), event
            if (kept := self._sieve.feed(piece)) != piece:
                event["delta"] = kept
                raw = frame(event, kind)
        elif self._copies and not kind.endswith(".delta"):
            if kind.endswith(("text.done", "part.done", "item.done")) or "response" in event:
                self._end_text()
            if self._take_copies_out_of(event, kind):
                raw = frame(event, kind)
        if kind in _OPENING_EVENTS:
            if self._opens:
                self.id = self.id or as_text(as_object(event.get("response")).get("id"))
                self._announced = self._as_asked(as_object(event.get("response")))
                self._emit(self._numbered({**event, "response": self._announced}), output=False)
        elif kind in ("response.completed", "response.incomplete"):
            self._ending, self._response = event, as_object(event.get("response"))
            self.done = self.complete = True
        elif kind == "response.failed":
            response = self._as_asked(as_object(event.get("response")))
            response["output"] = [*self.shown, *self._theirs(objects(response.get("output")))]
            self._refuse(self._numbered({**event, "response": response}, spend=False), {"error": response.get("error")})
        elif kind == "error" or event.get("error"):
            self._refuse(self._numbered(event, spend=False), event, done=False)
        elif as_object(event.get("item")).get("type") == "reasoning" and (self._silent or kind.endswith(".added")):
            self._silent.append((raw, event, kind))
        else:
            if self._silent and not (self._is_hidden(as_object(event.get("item"))) or self._is_of_hidden(event)):
                self._break_silence()
            self._item_event(raw, event, kind)

    def _end_text(self) -> None:
        sieve, self._sieve = self._sieve, None
        if sieve and (rest := sieve.feed("", ended=True)):
            event = {**self._delta, "delta": rest}
            self._item_event(frame(event, _TEXT_DELTA), event, _TEXT_DELTA)

    def _take_copies_out_of(self, event: Json, kind: str = "") -> bool:
        """A stream repeats each text whole, up to four times."""
        items = [as_object(event.get("item")), *objects(as_object(event.get("response")).get("output"))]
        parts = [as_object(event.get("part")), *(part for item in items for part in objects(item.get("content")))]
        texts = [part for part in parts if part.get("type") == "output_text"]
        return sum(map(self._take_copies_out, [event] if kind == "response.output_text.done" else texts)) > 0

    def _break_silence(self) -> None:
        events, self._silent = self._silent, []
        for event in events:
            self._item_event(*event)

    def _is_of_hidden(self, event: Json) -> bool:
        index = event.get("output_index")
        return self._numbers.get(index if isinstance(index, int) else as_text(event.get("item_id")), 0) is None

    def _item_event(self, raw: bytes, event: Json, kind: str) -> None:
        """Some servers leave the index out, and some announce an item only when it is done."""
        item, index = event.get("item"), event.get("output_index")
        item_id = as_text(event.get("item_id") or as_object(item).get("id"))
        key = index if isinstance(index, int) else item_id
        if isinstance(item, dict):
            if key not in self._numbers and (key != "" or kind.endswith(".added")):
                self._latest = None if self._is_hidden(item) else self._told
                self._told += self._latest is not None
                self._numbers.update((name, self._latest) for name in (key, item_id) if name != "")
            if kind.endswith(".done"):
                self._finished.append(item)
        elif key == "":
            return self._emit(self._numbered(event), output=kind.endswith(".delta"))
        number = self._numbers.get(key, self._latest)
        if number is None:
            return None
        output = kind.endswith(".delta") or as_object(item).get("type", "message") not in ("message", "reasoning")
        if kind.startswith(("response.content_part.", "response.output_text.")) and "content_index" not in event:
            event["content_index"] = 0
        elif number == index and event.get("sequence_number") == self._sequence:
            self._sequence += 1
            return self._emit(raw, output)
        return self._emit(self._numbered({**event, "output_index": number}), output)

    def _check(self, answer: Json) -> None:
        if not isinstance(answer.get("output"), list):
            raise unreadable(self.body)

    def _as_events(self, answer: Json) -> Iterator[Json]:
        return events_of(answer)

    def _whole(self, answer: Json) -> None:
        self._take_copies_out_of({"response": answer})
        self._response = answer

    def _close(self, last: bool) -> Reply:
        response = self._response
        items = objects(response.get("output")) or self._finished
        uses = [item for item in items if item.get("call_id") or item.get("type") == "function_call"]
        calls = [
            Call("", item["name"] if self._is_hidden(item) else "", as_text(item.get("arguments"))) for item in uses
        ]
        unrun = {id(uses[n]) for n in self._unrun(calls, response.get("status") == "incomplete", last)}
        sent_back = [as_input(item) for item in items if id(item) not in unrun]
        # Reasoning may come back only with the item that followed it, and other asides come back from the client.
        while sent_back and self._item(sent_back[-1]).role == Role.ASIDE:
            sent_back.pop()
        finish = as_object(response.get("incomplete_details")).get("reason") or response.get("status")
        self.usage = as_object(response.get("usage"))
        reply = self._reply(sent_back, _usage(self.usage), finish)
        hosted = (item for item in items if kind_of(item).endswith("_call") and not item.get("call_id"))
        if any(hosted) or any(item.results for item in reply.items):
            reply = replace(reply, measured=None)
        theirs = self._theirs(items)
        if len(theirs) < len(items):
            untold = sum(kind.endswith(".added") for *_, kind in self._silent) if self.streaming else len(theirs)
            while untold and theirs and theirs[-1].get("type") == "reasoning":
                theirs, untold = theirs[:-1], untold - 1
            self.spoken |= bool(theirs) and not self.streaming
        else:
            self._break_silence()
        self.altered = len(theirs) < len(items) or bool(self.shown) or self._copied
        self.shown += theirs
        if not reply.goes_on:
            self.id = self.id or as_text(response.get("id"))
        return reply

    def _finish(self, bill: Bill | None) -> bytes:
        response = {**self._as_asked(self._response), "output": self.shown}
        if bill and isinstance(response.get("usage"), dict):
            response["usage"] = bill.usage(response["usage"])
        if "output_text" in response:
            parts = (
                part for item in self.shown if item.get("type") == "message" for part in objects(item.get("content"))
            )
            response["output_text"] = "".join(as_text(part.get("text")) for part in parts)
        if not self.streaming:
            return encode(response)
        return self._numbered({**self._ending, "response": response}) if self._ending else b""

    def _heartbeat(self) -> None:
        # The SDKs' stream helpers refuse any event before `response.created`.
        event = {"type": "response.in_progress", "response": self._announced}
        self._emit(self._numbered(event) if self._announced else b": waiting\n\n", output=False)

    def _as_asked(self, response: Json) -> Json:
        request = self.request
        repeated = {
            name: request.value(name, Any) or default for name, default in _REPEATED.items() if name in response
        }
        chained = {"previous_response_id": request.continues} if request.continues else {}
        return {**response, **repeated, **chained, **({"id": self.id} if self.id else {})}

    def _numbered(self, event: Json, spend: bool = True) -> bytes:
        """An error spends no number, as the client never sees one that is repaired."""
        number = self._sequence + (0 if spend else len(self._error_events))
        self._sequence += spend
        return frame({**event, "sequence_number": number}, as_text(event.get("type")))

    def _theirs(self, items: list[Json]) -> list[Json]:
        return [item for item in items if not self._is_hidden(item)]

    def _is_hidden(self, item: Json) -> bool:
        return item.get("type") == "function_call" and item.get("name") in self.hidden


def _usage(usage: Json) -> Usage | None:
    cached = as_object(usage.get("input_tokens_details")).get("cached_tokens")
    reasoning = as_object(usage.get("output_tokens_details")).get("reasoning_tokens")
    counts = usage.get("input_tokens"), cached, usage.get("output_tokens"), reasoning
    return usage_of(*counts, usage.get("total_tokens")) if usage else None
