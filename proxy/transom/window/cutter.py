"""A history, with the means to measure its messages and cut them to size."""

from dataclasses import dataclass

from transom.history.history import History
from transom.history.items import Role
from transom.history.steps import Cut, Turn
from transom.window.counting import Meter

_MARKER_TOKENS = 35
_LEAST_TEXT = _MARKER_TOKENS + 1


@dataclass(slots=True)
class Cutter:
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
        if (keep := self._keep_within(texts, most)) is None:
            return None
        spared = tuple(position for position, text in enumerate(texts) if not self._is_over(text, most))
        return Cut(index, history.digests[index], results=keep, reader=self.reader, spared=spared)

    def caps(self, start: int, stop: int) -> tuple[Cut, ...]:
        return tuple(filter(None, map(self.capped, range(start, stop))))

    def size(self, start: int, stop: int, cuts: tuple[Cut, ...], turns: tuple[Turn, ...]) -> int:
        return self.meter.messages(self.history, range(start, stop), cuts) + sum(map(self.meter.turn, turns))

    def squeeze(self, start: int, allowance: int, request_level: int) -> tuple[Cut, ...] | None:
        """Cuts the tail's largest texts until it fits. None if it has too many messages to fit at all."""
        history = self.history
        most = min(allowance, self.tool_output_max or allowance)
        while True:
            cuts = []
            for index in range(start, len(history)):
                item = history[index]
                own = request_level if item.role == Role.USER else most
                results = self._keep_within([result.text for result in item.results], most)
                text = self._keep_within([item.text, item.reasoning, *(call.arguments for call in item.calls)], own)
                media = sum(tokens for _, tokens in item.media) <= (most if item.results else own - (text or 0) // 4)
                if results is not None or text is not None or (item.media and not media):
                    cuts.append(Cut(index, history.digests[index], results, text, media, self.reader))
            excess = self.size(start, len(history), tuple(cuts), ()) - allowance
            if excess <= 0:
                return tuple(cuts)
            if most <= _LEAST_TEXT:
                return None
            most = max(_LEAST_TEXT, min(most * 9 // 10, max(most // 2, most - excess)))

    def _keep_within(self, texts: list[str], most: int) -> int | None:
        """The characters to keep of each text so that none is above `most`. None if none is."""
        over = [text for text in texts if self._is_over(text, most)]
        return min((self.meter.fitting(text, most - _MARKER_TOKENS) for text in over), default=None)

    def _is_over(self, text: str, most: int) -> bool:
        return len(text) > most * 16 or self.meter.constant(text) > most
