"""Builds chat completions messages from the pieces in which a client saves them."""

from transom.replay.files.chat import STAMP, Chat, Notes, stamped
from transom.replay.files.pairing import paired
from transom.replay.recording import Stamp
from transom.wire.apis import CHAT
from transom.wire.codec import Json


class Transcript:
    def __init__(self, form: str, *lacks: str) -> None:
        self.notes = Notes(form, list(lacks))
        self.model = ""
        self.time: float | None = None
        """The time of the request that the next reply answers."""
        self._system: list[str] = []
        self._messages: list[Json] = []

    def instruct(self, text: str) -> None:
        self._system += [text] if text and text not in self._system else []

    def user(self, text: str, images: list[str]) -> None:
        if text or images:
            self._messages.append({"role": "user", "content": _content(text, images)})

    def say(self, text: str, field: str = "content") -> None:
        """Pieces of the model's that follow each other are one reply."""
        if text:
            reply = self._reply()
            reply[field] = f"{reply[field]}\n{text}" if reply.get(field) else text

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str, images: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(text, images)})

    def finish(self) -> Chat:
        system = [{"role": "system", "content": "\n\n".join(self._system)}] if self._system else []
        messages = system + paired(CHAT, self._messages, self.notes)
        return Chat(stamped(CHAT, {"model": self.model}, messages), self.notes)

    def _reply(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": None, STAMP: Stamp(self.time)})
        return self._messages[-1]


def _content(text: str, images: list[str]) -> str | list[Json]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return [{"type": "text", "text": text}, *parts] if parts else text
