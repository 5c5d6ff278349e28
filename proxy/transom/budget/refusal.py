"""Why an upstream refused a request."""

from enum import StrEnum, auto

from msgspec import Struct


class Cause(StrEnum):
    OVERFLOW = auto()
    TOOLS = auto()
    """Tools are refused, or there are too many, or the server cannot parse the model's call."""
    TOOL_CHOICE = auto()
    ROLE = auto()
    """A role is unknown, or a system message is not where it must be."""
    ROLE_ORDER = auto()
    REASONING_MISSING = auto()
    REASONING_INVALID = auto()
    STREAM_OPTIONS = auto()
    INCLUDE = auto()
    """The Responses API's `include: reasoning.encrypted_content` is refused."""
    OTHER = auto()


class Refusal(Struct, frozen=True):
    cause: Cause
    limit: int | None = None
    prompt_tokens: int | None = None
    """The prompt's size, if the error gives it exactly."""
    output_counts: bool = False
    """The error blames prompt and max tokens together, and the prompt alone may fit."""
    wants_signature: bool = False
    """The reasoning that is missing is a signature, not a text."""
