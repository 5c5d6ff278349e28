"""Replies of chat completions."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from transom.history.canonical import digest
from transom.history.steps import Usage
from transom.window.inputs import NO_TEXT, Reply
from transom.wire import content
from transom.wire.bill import Bill, usage_of
from transom.wire.chat.calls import Assembly, call_of, payload_of
from transom.wire.codec import Json, as_count, as_object, as_text, encode, objects, parse_object
from transom.wire.copies import Copies, Sieve
from transom.wire.framing import frame
from transom.wire.joiner import Joiner, unreadable
from transom.wire.request import Request

_TEXTS = ("content", "reasoning_content", "reasoning", "refusal")
_BLOCK_LISTS = ("reasoning_details", "thinking_blocks")
_BLOCK_TEXTS = ("text", "thinking", "summary", "signature", "data")
_NOT_SENT_BACK = (
    "annotations",
    "audio",
    "tool_calls",
    # Groq writes these, and refuses them in a request.
    "channel",
    "executed_tools",
)


class _Choice:
    """One message, put together from its deltas."""

    def __init__(self, known_names: frozenset[str], copies: Copies | None = None) -> None:
        self.sieve = copies and Sieve(copies)
        self.texts: dict[str, list[str]] = {}
        self.extras: Json = {}
        self.calls = Assembly(known_names)

    def add(self, delta: Json) -> bool:
        """Whether it held output other than calls."""
        output = False
        for name, value in delta.items():
            if value is None or name in ("role", "tool_calls"):
                continue
            if name in _TEXTS:
                text = content.read(value, "")[0] if isinstance(value, list) else as_text(value)
                self.texts.setdefault(name, []).append(text)
            elif name in _BLOCK_LISTS:
                for block in objects(value):
                    _add_block(self.extras.setdefault(name, []), block)
            elif name == "function_call":
                call = self.extras.setdefault(name, {})
                call.update((key, call.get(key, "") + as_text(text)) for key, text in as_object(value).items())
            else:
                self.extras[name] = {**as_object(self.extras.get(name)), **value} if isinstance(value, dict) else value
            output = output or bool(value)
        return output

    def takes_as_it_is(self, choice: Json) -> bool:
        """Adds a delta that has only more plain text, or only more arguments of a call that the client knows."""
        delta = as_object(choice.get("delta"))
        if len(delta) != 1 or choice.get("finish_reason") or choice.get("index") != 0:
            return False
        text = delta.get("content")
        if isinstance(text, str) and "<" not in text and "content" in self.texts:
            self.texts["content"].append(text)
            return True
        match delta.get("tool_calls"):
            case [{"index": int(index), "function": {"arguments": str(more)} as function} as call]:
                return len(call) == 2 and len(function) == 1 and self.calls.continues(index, more)
        return False

    def sift(self, delta: Json, ended: bool) -> bool:
        """Takes copies out of a delta that is yet to be added. Returns whether it has changed."""
        text = delta.get("content") or ""
        if not (self.sieve and isinstance(text, str)):
            return False
        if self.sieve.idle:
            if "<" not in text:
                return False
            # Plain chunks have gone around it.
            self.sieve.passed = next(filter(None, reversed(self.texts.get("content", ()))), "\n")
        if (kept := self.sieve.feed(text, ended)) != text:
            delta["content"] = kept
        return kept != text

    def message(self) -> Json:
        texts = {name: "".join(pieces) for name, pieces in self.texts.items()}
        return {"role": "assistant", **texts, **self.extras, "tool_calls": [d.entry() for d in self.calls.drafts]}


class ChatJoiner(Joiner):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._wants_usage = bool(as_object(request.value("stream_options", Any)).get("include_usage"))
        self._envelope: Json = {}
        self._earlier: list[Json] = []
        self._told = 0

    def begin(self, hidden: tuple[str, ...], copies: Copies | None = None) -> None:
        super().begin(hidden, copies)
        self._choices: dict[int, _Choice] = {}
        self._answer: Json = {}
        self._ending: list[Json] = []
        """The finish and all after it, which the client gets only from the last round."""
        self._decided = 0
        self._flowing: _Choice | None = None
        """The reply, while chunks that only continue it can be passed on as they are. Most chunks are such."""
        self._joined = self.spoken

    def _failure(self, error: Json) -> bytes:
        return frame(error)

    def _needs_no_finish(self) -> bool:
        """Some servers end a reply with `[DONE]` alone."""
        return bool(self._choices)

    def _echoes(self) -> list[list[Json]]:
        return [[message] for message in self.shown]

    def _event(self, raw: bytes, event: Json) -> None:
        if event.get("error") or event.get("object") == "error":
            return self._refuse(raw, event)
        choices, usage = objects(event.get("choices")), event.get("usage")
        if self._flowing and not usage and len(choices) == 1 and self._flowing.takes_as_it_is(choices[0]):
            return self._out.append(raw)
        changed = output = False
        if usage:
            self.usage = as_object(usage)
            if not self._wants_usage:
                del event["usage"]
                changed = True
        if not self._envelope and choices:
            self._envelope = {name: event[name] for name in ("id", "object", "created", "model") if name in event}
        elif self._joined and (choices or usage):
            event |= self._envelope
            changed = True
        finishes: list[Json] = []
        for choice in choices:
            number, delta = as_count(choice.get("index")), as_object(choice.get("delta"))
            message = self._choices.get(number)
            if message is None:
                message = self._choices[number] = _Choice(
                    self.request.params.tool_names | set(self.hidden), self._copies
                )
            if message.sift(delta, bool(choice.get("finish_reason"))):
                choice["delta"], changed = delta, True
            said = message.add(delta)
            if self._joined:
                delta.pop("role", None)
            if calls := delta.get("tool_calls"):
                told = self._add_calls(message, objects(calls))
                said = said or bool(told)
                if self.hidden:
                    delta["tool_calls"] = told
                    changed = True
                    if not told:
                        del delta["tool_calls"]
            output = output or said
            if reason := choice.get("finish_reason"):
                finishes.append(
                    {"index": number, "delta": {}, "finish_reason": reason} if said else {**choice, "delta": {}}
                )
                choice["finish_reason"] = None
                changed = self.complete = True
        if finishes:
            self._ending.append({**event, "choices": finishes})
            event.pop("usage", None)
        elif not output and (self._ending or (usage and not choices)):
            if choices or self._wants_usage or not usage:
                self._ending.append(event)
            return None
        if output or not (self.spoken and (changed or finishes)):
            self._emit(frame(event) if changed else raw, output)
        unchanged = self.spoke_this_round and not (self._joined or self._ending) and 0 in self._choices
        sifting = unchanged and (sieve := self._choices[0].sieve) and not sieve.idle
        self._flowing = self._choices[0] if unchanged and not sifting else None
        return None

    def _add_calls(self, message: _Choice, deltas: list[Json]) -> list[Json]:
        told = []
        for delta in deltas:
            draft, added = message.calls.add(delta)
            if draft.number is not None:
                told.append({"index": draft.number, **added})
        return told + self._tell(message, ended=False) if self.hidden else deltas

    def _tell(self, message: _Choice, ended: bool) -> list[Json]:
        """The client's calls, in order, each once its name can no longer become one of Transom's."""
        told, drafts = [], message.calls.drafts
        while self._decided < len(drafts):
            draft = drafts[self._decided]
            if not ended and (not draft.arguments or any(name.startswith(draft.name) for name in self.hidden)):
                break
            self._decided += 1
            if draft.name not in self.hidden:
                draft.number, self._told = self._told, self._told + 1
                told.append({"index": draft.number, **draft.entry()})
        return told

    def _check(self, answer: Json) -> None:
        choices = objects(answer.get("choices"))
        if not choices or not all(isinstance(choice.get("message"), dict) for choice in choices):
            raise unreadable(self.body)

    def _as_events(self, answer: Json) -> Iterator[Json]:
        envelope = {name: value for name, value in answer.items() if name not in ("usage", "type")}
        envelope["object"] = "chat.completion.chunk"
        for number, choice in enumerate(objects(answer["choices"])):
            delta = {"role": "assistant", **choice.pop("message")}
            if calls := objects(delta.pop("tool_calls", None)):
                delta["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
            finish = choice.get("finish_reason") or ("tool_calls" if calls else "stop")
            yield {**envelope, "choices": [{**choice, "index": number, "delta": delta, "finish_reason": finish}]}
        if answer.get("usage"):
            yield {**envelope, "choices": [], "usage": answer["usage"]}

    def _whole(self, answer: Json) -> None:
        for choice in objects(answer["choices"]):
            self._take_copies_out(choice["message"], "content")
            for part in objects(choice["message"].get("content")):
                self._take_copies_out(part)
        self._answer, self.usage, self._ending = answer, as_object(answer.get("usage")), [answer]

    def _close(self, last: bool) -> Reply:
        ends = [choice for chunk in self._ending for choice in objects(chunk.get("choices"))]
        if self.streaming:
            for number, choice in self._choices.items():
                rest: Json = {}
                if choice.sift(rest, ended=True):
                    choice.add(rest)
                    self._emit(self._chunk(rest, number))
            drafted = [self._choices[number] for number in sorted(self._choices)] or [_Choice(frozenset())]
            if self.hidden and (told := self._tell(drafted[0], ended=True)):
                self._emit(self._chunk({"tool_calls": told}))
            messages = [choice.message() for choice in drafted]
        else:
            messages = [{**choice["message"], "role": "assistant"} for choice in ends]
        message, entries = messages[0], objects(messages[0].get("tool_calls"))
        theirs = [entry for entry in entries if payload_of(entry)[0].get("name") not in self.hidden]
        self.altered = len(theirs) < len(entries) or bool(self._earlier) or self._copied
        self.shown = [self._join(message, theirs, ends), *messages[1:]] if self.altered else messages
        self._earlier.append(message)
        self.spoken |= not self.streaming and bool(self.shown[0].get("content"))
        finish = next(filter(None, (end.get("finish_reason") for end in ends)), None)
        if not self.altered:
            return self._reply([_sent_back(message, entries)], _usage(self.usage), finish)
        calls = list(map(call_of, entries))
        unrun = self._unrun(calls, finish == "length", last)
        run = [n for n in range(len(calls)) if n not in unrun]
        reply = self._reply(
            [_sent_back(message, [self._replayable(entries[n], n) for n in run])], _usage(self.usage), finish
        )
        as_made = (replace(call, arguments=calls[n].arguments) for call, n in zip(reply.calls, run, strict=False))
        return replace(reply, calls=tuple(as_made))

    def _join(self, message: Json, theirs: list[Json], ends: list[Json]) -> Json:
        shown = {name: value for name, value in message.items() if name != "tool_calls"}
        for name in _TEXTS:
            if earlier := "".join(text for one in self._earlier if isinstance(text := one.get(name), str)):
                own, as_part = shown.get(name), {"type": "text", "text": earlier}
                shown[name] = [as_part, *own] if isinstance(own, list) else earlier + as_text(own)
        if theirs:
            numbered = [entry | {"index": n} if "index" in entry else entry for n, entry in enumerate(theirs)]
            return {**shown, "tool_calls": numbered}
        for end in ends:
            if end.get("finish_reason") == "tool_calls":
                end["finish_reason"] = "stop"
        return {**shown, "content": shown.get("content") or ""}

    def _replayable(self, entry: Json, position: int) -> Json:
        """Servers refuse their own call when it comes back with no id, or with arguments that are not an object."""
        entry, call = dict(entry), call_of(entry)
        if call.name in self.hidden:
            if not call.id:
                number = digest(len(self.request.history), as_count(self.usage.get("prompt_tokens")), position)
                entry["id"] = f"{number:016x}"[-9:]
            if parse_object(call.arguments) is None:
                entry["function"] = {**payload_of(entry)[0], "arguments": "{}"}
        return entry

    def _finish(self, bill: Bill | None) -> bytes:
        if bill and (billed := [chunk for chunk in self._ending if isinstance(chunk.get("usage"), dict)]):
            billed[-1]["usage"] = bill.usage(billed[-1]["usage"])
        if self.streaming:
            return b"".join(map(frame, self._ending)) + b"data: [DONE]\n\n"
        if not (self.altered or bill):
            return self.body
        objects(self._answer["choices"])[0]["message"] = self.shown[0]
        return encode(self._answer)

    def _heartbeat(self) -> None:
        delta = {}
        if not self._envelope:
            name = f"chatcmpl-{digest(id(self), self.request.history.chain[-1]):016x}"
            self._envelope = {
                "id": name,
                "object": "chat.completion.chunk",
                "created": 0,
                "model": self.request.params.model,
            }
            self._joined, delta = True, {"role": "assistant"}
        self._emit(self._chunk(delta), output=False)

    def _chunk(self, delta: Json, number: int = 0) -> bytes:
        return frame({**self._envelope, "choices": [{"index": number, "delta": delta, "finish_reason": None}]})


def _add_block(blocks: list[Json], block: Json) -> None:
    same = (
        old for old in blocks[-8:] if (old.get("index"), old.get("type")) == (block.get("index"), block.get("type"))
    )
    old = next(same, None) if "data" not in block else None
    if old is None:
        blocks.append(dict(block))
        return
    for name, value in block.items():
        if value is not None:
            old[name] = as_text(old.get(name)) + as_text(value) if name in _BLOCK_TEXTS else value


def _sent_back(message: Json, calls: list[Json]) -> Json:
    kept = {name: value for name, value in message.items() if value is not None and name not in _NOT_SENT_BACK}
    if calls:
        calls = [{k: v for k, v in call.items() if k != "index"} if "index" in call else call for call in calls]
        return {**kept, "content": message.get("content") or "", "tool_calls": calls}
    if isinstance(audio := message.get("audio"), dict):
        return {**kept, "audio": {"id": audio.get("id")}}
    return {**kept, "content": message.get("content") or NO_TEXT}


def _usage(usage: Json) -> Usage | None:
    cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    reasoning = as_object(usage.get("completion_tokens_details")).get("reasoning_tokens")
    counts = usage.get("prompt_tokens"), cached, usage.get("completion_tokens"), reasoning
    return usage_of(*counts, usage.get("total_tokens")) if usage else None
