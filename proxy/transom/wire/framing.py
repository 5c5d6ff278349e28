"""How a stream is divided into events."""

from abc import ABC, abstractmethod

from transom.wire.codec import Json, encode


class Framing(ABC):
    content_type: str
    separator: bytes
    """It ends each event."""

    @abstractmethod
    def frame(self, event: Json) -> bytes: ...

    @abstractmethod
    def data_of(self, event: bytes) -> bytes:
        """The JSON in an event, which is empty if the event holds none."""


class ServerSentEvents(Framing):
    content_type = "text/event-stream; charset=utf-8"
    separator = b"\n\n"

    def frame(self, event: Json) -> bytes:
        return frame(event, event.get("type", ""))

    def data_of(self, event: bytes) -> bytes:
        if event.startswith(b"data: ") and b"\n" not in event:
            return event[6:]
        # llama.cpp has sent its errors in a field of their own.
        lines = [line.partition(b":") for line in event.split(b"\n")]
        data = [value.strip() for name, _, value in lines if name == b"data"]
        return b"\n".join(data or [b'{"error":%b}' % value for name, _, value in lines if name == b"error"])


class JsonPerLine(Framing):
    content_type = "application/x-ndjson"
    separator = b"\n"

    def frame(self, event: Json) -> bytes:
        return encode(event) + self.separator

    def data_of(self, event: bytes) -> bytes:
        return event.strip()


SSE = ServerSentEvents()
NDJSON = JsonPerLine()
_BY_MEDIA_TYPE = {framing.content_type.partition(";")[0]: framing for framing in (SSE, NDJSON)}


def framing_of(content_type: str) -> Framing | None:
    """None if a body of this type is not a stream."""
    for name, framing in _BY_MEDIA_TYPE.items():
        if name in content_type.lower():
            return framing
    return None


def frame(data: Json, name: str = "") -> bytes:
    """A server-sent event."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % encode(data)


class Events:
    """Splits a stream, cut anywhere, into its events."""

    def __init__(self, framing: Framing) -> None:
        self._separator = framing.separator
        self._pending: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        """Each without its separator."""
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r", b"")
        pending = self._pending
        if pending:
            ends_one = self._separator in chunk or pending[-1][-1:] + chunk[:1] == self._separator
            pending += [chunk] if chunk else []
            if not ends_one:
                return []
            chunk = b"".join(pending)
        events = chunk.split(self._separator)
        rest = events.pop()
        self._pending = [rest] if rest else []
        return events
