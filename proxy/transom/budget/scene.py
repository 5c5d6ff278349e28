"""What a rollover works with."""

from dataclasses import dataclass

from transom.budget.meter import Meter
from transom.conversation.history import History
from transom.conversation.steps import Cut

_MARKER_TOKENS = 35


@dataclass(slots=True)
class Scene:
    """Every size here is in unscaled tokens."""

    history: History
    meter: Meter
    reader: str
    """The name of the history tool, if the model has it."""
    tool_output_max: int | None

    def capped(self, index: int) -> Cut | None:
        """The cut that a tool result gets when it is first sent."""
        history, most = self.history, self.tool_output_max
        # No text has more tokens than bytes, and a weight is a quarter of those.
        if most is None or history.weight(index, index + 1) * 4 <= most:
            return None
        texts = [result.text for result in history[index].results]
        if (keep := self.keep_within(texts, most)) is None:
            return None
        spared = tuple(position for position, text in enumerate(texts) if not self._is_over(text, most))
        return Cut(index, history.digests[index], results=keep, reader=self.reader, spared=spared)

    def keep_within(self, texts: list[str], most: int) -> int | None:
        """The characters to keep of each text so that none is above `most`. None if none is."""
        over = [text for text in texts if self._is_over(text, most)]
        return min((self.meter.fitting(text, most - _MARKER_TOKENS) for text in over), default=None)

    def _is_over(self, text: str, most: int) -> bool:
        return len(text) > most * 16 or self.meter.constant(text) > most
