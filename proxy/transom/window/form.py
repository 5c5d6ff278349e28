"""How much of Transom's a request carries upstream.

A request starts in the usual form, or in the last if the upstream has refused the conversation's openings.
A remedy only moves it down this list, so the tries come to an end:

    USUAL -> NO_CALLS    The model spent its reply on a broken call, or the server could not parse a call.
          -> NO_TOOLS    The model goes on calling Transom's tools, and `tool_choice: none` cannot stop it.
          -> AS_SENT     The request may fit the model's window without Transom's additions, but not with them.

A refusal that has no remedy of its own also leads to one of the last two forms, as a last try.

There is one way back:

    AS_SENT -> USUAL     The upstream refused that form as too large too. The number of repairs is bounded.
"""

from enum import IntEnum, auto


class Form(IntEnum):
    USUAL = auto()
    """The window, with Transom's tools if it has them."""
    NO_CALLS = auto()
    """The same, with `tool_choice: none`."""
    NO_TOOLS = auto()
    """The window, without Transom's tools, fragments and hidden rounds."""
    AS_SENT = auto()
    """The client's whole history and max tokens, and nothing of Transom's."""

    @property
    def hides_tools(self) -> bool:
        return self >= Form.NO_TOOLS

    def after_remedy(self, wanted: "Form") -> "Form":
        return max(self, wanted)

    def after_overflow(self) -> "Form":
        """Going without the tools was no cure, so the handoff and the next window may as well have them."""
        return Form.USUAL if self is Form.AS_SENT else self
