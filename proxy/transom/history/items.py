"""What the core knows of a message, whichever API carried it."""

import json
import re
from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


class Role(IntEnum):
    SYSTEM = 0
    USER = 1
    TOOL = 2
    ASSISTANT = 3
    ASIDE = 4
    """Part of a reply that clients may drop or rewrite, such as a reasoning item. Comparisons skip it."""
    PINNED = 5
    """Opaque provider state, of which the newest outlives a rollover."""
    STANDING = 6
    """Tools or settings given as a message, which hold for the rest of the conversation."""


class Call(Struct, frozen=True, array_like=True):
    id: str
    name: str
    arguments: str
    kind: str = ""
    """The API's name for a call that is not of a function."""
    toolset: str = ""
    """The family of tools that it belongs to, which its result must name too."""

    @property
    def takes_text(self) -> bool:
        return self.kind in ("", "custom_tool_call")


class Result(Struct, frozen=True):
    call_id: str
    text: str
    failed: bool = False
    """The client marks it as an error, which no text inside it can do."""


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
    refers_back: bool = False
    """It cites what a provider's own tool found in an earlier message."""
    id: str = ""
    """The provider's id for the message, by which a client may refer to it."""
    is_reference: bool = False
    blocks: tuple[str, ...] = ()
    """The texts of a user message that has several."""
    changes_tools: bool = False
    """It loads, adds or removes a tool."""
    compaction: bool = False
    """It holds a provider's summary of all that came before it."""
    running: tuple[str, ...] = ()
    """The ids of the calls that it leaves open, whose results may come many messages later."""
    waits: bool = False
    """A provider's own tool has yet to answer it. Until the next reply does, only results may follow."""
    in_program: bool = False
    """A program that the model wrote makes its calls, and is paused until they have their results."""
    lapses: bool = False
    """It is an instruction that the provider shows only until the next user message or result."""
    stands_apart: bool = False
    """The provider refuses it right after another message of this kind."""
    name: str = ""
    """Who is speaking, in a chat of several."""
    enclosed: str = ""
    """The text of its documents, and of what a provider's own tools did. Digests are stored, so they leave it out."""
    attachments: tuple[str, ...] = ()
    """The kinds of what it holds that is no text: "image", "audio" or "file"."""

    @property
    def thought_length(self) -> int:
        """How many characters at the start of its text are reasoning."""
        if self.role == Role.ASIDE:
            return len(self.text)
        return thought.end() if self.role == Role.ASSISTANT and (thought := _THOUGHT.match(self.text)) else 0

    def transcript(self) -> str:
        """Its text, as search indexes it and the model reads it back.

        Reasoning is left out. A digest is blind to it, and a passage is known by its offsets and its message's digest.
        What it encloses comes last, where it moves no offset in the message's own text.
        """
        return "\n".join(filter(None, (self.own_transcript(), self.enclosed)))

    def own_transcript(self) -> str:
        """Its results, its text and its calls."""
        calls = [f"{call.name}({unescaped(call.arguments)})" for call in self.calls]
        return "\n".join(
            filter(None, [*(result.text for result in self.results), self.text[self.thought_length :], *calls])
        )


def open_calls(reply: Sequence[Item]) -> tuple[Call, ...]:
    """A provider's own tools come with their results."""
    answered = {result.call_id for item in reply for result in item.results}
    return tuple(call for item in reply for call in item.calls if call.id not in answered)


def unescaped(arguments: str) -> str:
    """JSON arguments with each escape as its character, so that a file that was written reads as that file."""
    if "\\" not in arguments or not arguments.lstrip().startswith("{"):
        return arguments
    body = arguments.replace("\\\\", "\\u005c").replace('\\"', '"').replace('"', '\\"')
    try:
        text: str = json.loads(f'"{body}"', strict=False)
    except ValueError:
        return arguments
    return text.encode(errors="replace").decode()  # An escape may be half of a surrogate pair.
