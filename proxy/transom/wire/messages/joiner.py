"""Replies of the Messages API."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from transom.history.items import Call
from transom.history.steps import Usage
from transom.window.inputs import NO_TEXT, Reply
from transom.wire.bill import Bill
from transom.wire.codec import Json, as_count, as_object, as_text, encode, objects, parse_object
from transom.wire.copies import Copies, Sieve
from transom.wire.framing import frame
from transom.wire.joiner import Joiner, unreadable
from transom.wire.request import Request

THINKING = ("thinking", "redacted_thinking")
# The fields of a block that a stream sends as deltas.
_DELTAS = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}
_INPUTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


@dataclass(slots=True)
class _Block:
    start: Json
    number: int | None
    """Its index for the client. None if it is hidden."""
    pieces: dict[str, list[str]] = field(default_factory=dict)

    def arguments(self) -> str:
        return "".join(self.pieces.get("partial_json", ())) or as_text(self.start.get("input") or None)

    def whole(self) -> Json:
        block = dict(self.start)
        for name, pieces in self.pieces.items():
            if name == "partial_json":
                block["input"] = parse_object(self.arguments()) or {}
            else:
                block[name] = as_text(block.get(name)) + "".join(pieces)
        return block


@dataclass(slots=True)
class _Text:
    """A text block on its way through a sieve."""

    sieve: Sieve
    waiting: list[tuple[bytes, Json, str]]
    """Its events, until it has more than white space. The API refuses a blank block that is sent back."""
    changed: bool = False


class MessagesJoiner(Joiner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._started = False
        self._told = 0
        self._earlier: list[Json] = []

    def begin(self, hidden: tuple[str, ...], copies: Copies | None = None) -> None:
        super().begin(hidden, copies)
        self._blocks: dict[int, _Block] = {}
        self._texts: dict[int, _Text] = {}
        self._ending: Json = {}
        """The `message_delta` event, or the whole answer."""
        self._stop: Json = {"type": "message_stop"}

    def _failure(self, error: Json) -> bytes:
        return frame({"type": "error", **error}, "error")

    def _event(self, raw: bytes, event: Json) -> None:
        kind = as_text(event.get("type"))
        if kind.startswith("content_block_"):
            self._sift(raw, event, kind)
        elif kind == "error" or event.get("error"):
            self._refuse(raw, event)
        elif kind == "message_start":
            self.usage = as_object(as_object(event.get("message")).get("usage"))
            if not self._started:
                self._started = True
                self._emit(raw, output=False)
        elif kind == "message_delta":
            self.usage |= {name: value for name, value in as_object(event.get("usage")).items() if value is not None}
            self._ending = event
        elif kind == "message_stop":
            self._stop, self.done, self.complete = event, True, True
        elif kind != "ping":
            self._emit(raw, output=False)

    def _sift(self, raw: bytes, event: Json, kind: str) -> None:
        index = as_count(event.get("index"))
        if kind == "content_block_start":
            self._end_text(index)
            if self._copies and as_object(event.get("content_block")).get("type") == "text":
                self._texts[index] = _Text(Sieve(self._copies), [])
        if (text := self._texts.get(index)) is None:
            return self._block_event(raw, event, kind, index)
        if kind == "content_block_stop":
            return self._block_event(raw, event, kind, index) if self._end_text(index) else None
        holder, kept = as_object(event.get("delta") or event.get("content_block")), ""
        if isinstance(piece := holder.get("text"), str) and (kept := text.sieve.feed(piece)) != piece:
            holder["text"] = kept
            raw, text.changed = frame(event, kind), True
        if text.waiting or kind == "content_block_start":
            text.waiting.append((raw, event, kind))
            return self._show(text, index) if kept.strip() else None
        return self._block_event(raw, event, kind, index)

    def _end_text(self, index: int) -> bool:
        """Returns whether the block is kept."""
        if (text := self._texts.pop(index, None)) is None:
            return True
        if rest := text.sieve.feed("", ended=True):
            event = {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": rest}}
            text.waiting.append((frame(event, "content_block_delta"), event, "content_block_delta"))
        elif text.waiting and text.changed:
            return False
        self._show(text, index)
        return True

    def _show(self, text: _Text, index: int) -> None:
        events, text.waiting = text.waiting, []
        for event in events:
            self._block_event(*event, index)

    def _block_event(self, raw: bytes, event: Json, kind: str, index: int) -> None:
        if kind == "content_block_start":
            start = as_object(event.get("content_block"))
            hidden = self._is_hidden(start)
            self._blocks[index] = _Block(start, None if hidden else self._told)
            self._told += not hidden
        if (block := self._blocks.get(index)) is None:
            raise unreadable(raw)
        for name, value in as_object(event.get("delta")).items():
            if name == "citation":
                block.start["citations"] = [*objects(block.start.get("citations")), value]
            elif name != "type" and isinstance(value, str):
                block.pieces.setdefault(name, []).append(value)
        if block.number is not None:
            output = kind == "content_block_delta" or block.start.get("type") not in ("text", *THINKING)
            self._emit(raw if block.number == index else frame({**event, "index": block.number}, kind), output)
        if event.get("incomplete"):
            # The block is left out, and the next one takes its index.
            del self._blocks[index]
            self._told -= block.number is not None

    def _check(self, answer: Json) -> None:
        if not isinstance(answer.get("content"), list):
            raise unreadable(self.body)

    def _as_events(self, answer: Json) -> Iterator[Json]:
        ending = {name: value for name, value in answer.items() if name.startswith("stop_") or name == "container"}
        yield {"type": "message_start", "message": {**answer, **dict.fromkeys(ending), "content": []}}
        for index, block in enumerate(objects(answer["content"])):
            texts = [name for name in _DELTAS if isinstance(block.get(name), str)]
            deltas = [{"type": _DELTAS[name], name: block[name]} for name in texts]
            block |= dict.fromkeys(texts, "")
            if block.get("input"):
                deltas.append({"type": "input_json_delta", "partial_json": as_text(block["input"])})
                block["input"] = {}
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": answer.get("usage") or {"output_tokens": 0}}
        yield {"type": "message_stop"}

    def _whole(self, answer: Json) -> None:
        blocks = [one for one in objects(answer["content"]) if not self._take_copies_out(one) or one["text"].strip()]
        self._blocks = {index: _Block(block, None) for index, block in enumerate(blocks)}
        self.usage, self._ending = as_object(answer.get("usage")), answer

    def _close(self, last: bool) -> Reply:
        for index in list(self._texts):
            self._end_text(index)
        ending = as_object(self._ending.get("delta")) if self.streaming else self._ending
        drafts = list(self._blocks.values())
        uses = [draft for draft in drafts if draft.start.get("type") == "tool_use"]
        calls = [Call("", as_text(draft.start.get("name")), draft.arguments()) for draft in uses]
        unrun = {id(uses[n]) for n in self._unrun(calls, ending.get("stop_reason") == "max_tokens", last)}
        blocks = [draft.whole() for draft in drafts if id(draft) not in unrun]
        sent_back = [block for block in blocks if block.get("type") != "text" or as_text(block.get("text")).strip()]
        if all(block.get("type") in THINKING for block in sent_back):
            sent_back.append({"type": "text", "text": NO_TEXT})
        reply = self._reply(
            [{"role": "assistant", "content": sent_back}], _usage(self.usage), ending.get("stop_reason")
        )
        passes = [one for one in objects(self.usage.get("iterations")) if one.get("type") == "message"]
        if passes or any(as_text(block.get("type")).endswith("_tool_use") for block in blocks):
            reply = replace(reply, measured=_usage(passes[-1]) if passes else None)
        if reply.goes_on and (container := as_object(ending.get("container")).get("id")):
            asked = self.request.value("container", Any)
            self.request.fields["container"] = encode(
                {**asked, "id": container} if isinstance(asked, dict) else container
            )

        theirs = [block for block in blocks if not self._is_hidden(block)]
        self.altered = len(theirs) < len(drafts) or bool(self._earlier) or self._copied
        if self.altered and ending.get("stop_reason") == "tool_use" and all(call.name in self.hidden for call in calls):
            ending["stop_reason"] = "end_turn"
        if reply.goes_on and not self.streaming:
            theirs = [block for block in theirs if block.get("type") not in THINKING]
            self.spoken |= bool(theirs)
        self._earlier += theirs
        self.shown = [{"role": "assistant", "content": self._earlier}]
        return reply

    def _finish(self, bill: Bill | None) -> bytes:
        # The client may have had an earlier round's figures in `message_start`.
        usage = {"usage": bill.usage({**dict.fromkeys(_INPUTS, 0), **self.usage})} if bill else {}
        if self.streaming:
            delta = frame(self._ending | usage, "message_delta") if self._ending else b""
            return delta + frame(self._stop, "message_stop")
        return encode(self._ending | usage | {"content": self._earlier}) if self.altered or bill else self.body

    def _heartbeat(self) -> None:
        self._emit(frame({"type": "ping"}, "ping"), output=False)

    def _is_hidden(self, block: Json) -> bool:
        return block.get("type") == "tool_use" and block.get("name") in self.hidden


def _usage(usage: Json) -> Usage | None:
    fresh, written, cached = (as_count(usage.get(name)) for name in _INPUTS)
    thinking = as_count(as_object(usage.get("output_tokens_details")).get("thinking_tokens"))
    return Usage(fresh + written + cached, cached, as_count(usage.get("output_tokens")), thinking) if usage else None
