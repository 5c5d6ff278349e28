"""What the core knows of a message, whichever API carried it."""

from enum import IntEnum

from msgspec import Struct


class Role(IntEnum):
    SYSTEM = 0
    USER = 1
    TOOL = 2
    ASSISTANT = 3
    ASIDE = 4
    """Part of a reply that clients may drop or rewrite, such as a reasoning item. Comparisons skip it."""
    PINNED = 5
    """Opaque provider state, of which the newest outlives a rollover."""


class Call(Struct, frozen=True, array_like=True):
    id: str
    name: str
    arguments: str


class Result(Struct, frozen=True):
    call_id: str
    text: str


class Item(Struct, frozen=True):
    role: Role
    text: str = ""
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()
    media: tuple[tuple[int, int], ...] = ()
    """The digest and the billed tokens of each image, file or sound."""
    reasoning: str = ""
    signed: bool = False
    """Its reasoning is valid only after the very prefix that it followed."""

    def transcript(self) -> str:
        """All its text, as search indexes it and the model reads it back."""
        calls = [f"{call.name}({call.arguments})" for call in self.calls]
        return "\n".join(filter(None, [*(result.text for result in self.results), self.text, *calls]))
