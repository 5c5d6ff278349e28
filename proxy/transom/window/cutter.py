"""A history, with the means to measure its messages and cut them to size."""

from collections.abc import Sequence

from msgspec import Struct

from transom.history.history import History
from transom.history.steps import Cut, Turn
from transom.window.counting import Meter

_MARKER_TOKENS = 35
_LEAST_TEXT = _MARKER_TOKENS + 1


class Cutter(Struct):
    """Every size here is in unscaled tokens."""

    history: History
    meter: Meter
    reader: str
    """The name of the history tool, if the model has it."""
    tool_output_max: int | None

    def size(self, indexes: range, cuts: tuple[Cut, ...], turns: tuple[Turn, ...] = ()) -> int:
        return self.meter.messages(self.history, indexes, cuts) + sum(map(self.meter.turn, turns))

    def caps(self, indexes: range, made: tuple[Cut, ...] = ()) -> tuple[Cut, ...]:
        """The cuts that `tool_output_max_tokens` makes, in the messages that have none of those `made` before."""
        if (most := self.tool_output_max) is None:
            return ()
        cut_before = {cut.index for cut in made}
        # No text has more tokens than bytes, and a weight is a quarter of those.
        large = (at for at in indexes if self.history.weight(at, at + 1) * 4 > most and at not in cut_before)
        return tuple(filter(None, (self._cut(at, most, results_only=True) for at in large)))

    def cuts(self, indexes: Sequence[int], most: int) -> tuple[Cut, ...]:
        """The cuts after which no text of these messages is above `most`."""
        return tuple(filter(None, (self._cut(at, most, results_only=False) for at in indexes)))

    def squeeze(self, indexes: range, allowance: int, most: int) -> tuple[Cut, ...] | None:
        """Cuts the largest texts until all fit. None if there are too many to fit at all."""
        most = max(_LEAST_TEXT, min(most, allowance, self.tool_output_max or most))
        while (excess := self.size(indexes, cuts := self.cuts(indexes, most)) - allowance) > 0:
            if most <= _LEAST_TEXT:
                return None
            most = max(_LEAST_TEXT, min(most * 9 // 10, max(most // 2, most - excess)))
        return cuts

    def _cut(self, index: int, most: int, results_only: bool) -> Cut | None:
        item = self.history[index]
        texts = [result.text for result in item.results]
        results, text, media = self._keep_within(texts, most), None, True
        if not results_only:
            text = self._keep_within([item.text, item.reasoning, *(call.arguments for call in item.calls)], most)
            media = sum(tokens for _, tokens in item.media) <= most
        if results is None and text is None and media:
            return None
        spared = () if results is None else tuple(n for n, one in enumerate(texts) if not self._is_over(one, most))
        return Cut(index, self.history.digests[index], results, text, media, self.reader, spared)

    def _keep_within(self, texts: list[str], most: int) -> int | None:
        """The characters to keep of each text so that none is above `most`. None if none is."""
        over = [text for text in texts if self._is_over(text, most)]
        return min((self.meter.fitting(text, most - _MARKER_TOKENS) for text in over), default=None)

    def _is_over(self, text: str, most: int) -> bool:
        return len(text) > most * 16 or self.meter.constant(text) > most
