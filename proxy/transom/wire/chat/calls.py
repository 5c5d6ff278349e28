"""Tool calls in chat completions, and their assembly from deltas however untidy."""

from collections.abc import Set

from msgspec import Struct, field

from transom.history.items import Call
from transom.wire.codec import Json, as_object, as_text, parse_object

_USUAL = frozenset({"index", "id", "type", "function", "custom"})


def payload_of(entry: Json) -> tuple[Json, str]:
    """The object that holds a call's name, and the field that holds its arguments."""
    if isinstance(entry.get("custom"), dict):
        return entry["custom"], "input"
    return as_object(entry.get("function")), "arguments"


def call_of(entry: Json) -> Call:
    payload, arguments = payload_of(entry)
    return Call(as_text(entry.get("id")), as_text(payload.get("name")), as_text(payload.get(arguments)))


def _extras(delta: Json) -> Json:
    return {name: value for name, value in delta.items() if value is not None and name not in _USUAL}


class Draft(Struct):
    id: str = ""
    name: str = ""
    custom: bool = False
    arguments: list[str] = field(default_factory=list)
    extras: Json = field(default_factory=dict)
    number: int | None = None
    """Its index for the client, once the client has been told of it."""

    def payload(self, name: str, arguments: str) -> Json:
        named = {"name": name} if name else {}
        return (
            {"custom": {**named, "input": arguments}}
            if self.custom
            else {"function": {**named, "arguments": arguments}}
        )

    def entry(self) -> Json:
        kind = "custom" if self.custom else "function"
        return {"id": self.id, "type": kind, **self.payload(self.name, "".join(self.arguments)), **self.extras}


class Assembly:
    def __init__(self, known_names: Set[str]) -> None:
        self.drafts: list[Draft] = []
        self._by_index: dict[int, Draft] = {}
        self._known_names = known_names

    def add(self, delta: Json) -> tuple[Draft, Json]:
        """The call that a delta belongs to, and what the delta adds to it."""
        call, index = call_of(delta), delta.get("index")
        if isinstance(index, int):
            draft = self._by_index.get(index)
        else:
            same_id = (draft for draft in reversed(self.drafts[-64:]) if call.id and draft.id == call.id)
            draft = next(same_id, self.drafts[-1] if self.drafts else None)
        if draft is None or self._starts_another(draft, call):
            draft = Draft(custom=payload_of(delta)[1] == "input")
            self.drafts.append(draft)
        if isinstance(index, int):
            self._by_index[index] = draft
        extras = {} if _USUAL.issuperset(delta) else _extras(delta)
        more_name = call.name.removeprefix(draft.name)
        draft.id = draft.id or call.id
        draft.name += more_name
        draft.extras |= extras
        if call.arguments:
            draft.arguments.append(call.arguments)
        return draft, {**draft.payload(more_name, call.arguments), **extras}

    def continues(self, index: int, arguments: str) -> bool:
        """Adds the arguments if the client knows their call by the same index."""
        draft = self._by_index.get(index)
        if draft is None or draft.number != index or draft.custom or not arguments:
            return False
        draft.arguments.append(arguments)
        return True

    def _starts_another(self, draft: Draft, call: Call) -> bool:
        """Some servers give every call one index, and some give every fragment a new id."""
        if not (call.name and draft.name):
            return False
        new_id = bool(call.id) and call.id != draft.id
        if not draft.arguments:
            return new_id and call.name != draft.name and {draft.name, call.name} <= self._known_names
        finished = draft.arguments[-1].rstrip().endswith("}") and parse_object("".join(draft.arguments)) is not None
        return finished and (bool(call.arguments) or call.name != draft.name or new_id)
