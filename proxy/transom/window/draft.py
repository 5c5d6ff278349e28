"""The window while one request changes it.

`window` is always `settled` with `turn` added. A step that only adds a turn stores only that turn. `rewritten` says
that `settled` is no longer the parent step's window, so that the step must store it whole.
"""

from msgspec import Struct
from msgspec.structs import replace

from transom.history.steps import Turn, Window


class Draft(Struct):
    settled: Window
    turn: Turn
    window: Window
    rewritten: bool

    @staticmethod
    def of(window: Window, at: int, rewritten: bool) -> "Draft":
        """`at` is the length of the request's history."""
        return Draft(window, Turn(at), window, rewritten)

    @property
    def has_turn(self) -> bool:
        return self.turn != Turn(self.turn.at)

    def extend(self, turn: Turn) -> None:
        """Changes only the end of what the model sees, so the prompt cache holds."""
        self.turn = turn
        self.window = self.settled.after(turn)

    def add_fragment(self, text: str) -> None:
        """The fragment follows the newest hidden round, or else the client's newest message."""
        turn = self.turn
        if turn.rounds:
            last = replace(turn.rounds[-1], fragments=(*turn.rounds[-1].fragments, text))
            self.extend(replace(turn, rounds=(*turn.rounds[:-1], last)))
        else:
            self.extend(replace(turn, fragments=(*turn.fragments, text)))

    def annotate(self, settled: Window) -> None:
        """Changes what is stored about the window, and nothing that the model sees."""
        self.settled = settled
        self.rewritten = True
        self.extend(self.turn)

    def rewrite(self, settled: Window) -> None:
        """Changes what the model has already seen, which costs the prompt cache.

        The turn's notes, cuts and flags join the settled window. Only what it adds to the messages stays a turn.
        """
        turn = self.turn
        self.settled = settled.after(replace(turn, fragments=(), rounds=(), recall=None))
        self.rewritten = True
        self.extend(Turn(turn.at, fragments=turn.fragments, rounds=turn.rounds, recall=turn.recall))
