"""Tokens against turns, as an SVG. It has no background, and its colours are mid-tones that read on light and dark."""

from math import ceil, floor, log10

from transom.replay.costs import Comparison

_WIDTH, _HEIGHT = 810, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 614, 30, 272
_GREY, _BLUE, _ORANGE = "#747c87", "#2f7ce8", "#c9620f"
_LABEL_HEIGHT = 38


def draw(comparison: Comparison) -> str:
    turns, window = comparison.turns, comparison.context_window
    whole, seen = [request.prompt for request in comparison.everything], [turn.seen for turn in turns]
    bound = window if window and window <= 2 * max(whole) else comparison.limit
    highest = max(*whole, *seen, bound) * 1.04

    def x(turn: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (turn - 1) / max(1, len(turns) - 1), 1)

    def y(tokens: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * tokens / highest, 1)

    def points(sizes: list[int]) -> str:
        return " ".join(f"{x(turn)},{y(size)}" for turn, size in enumerate(sizes, 1))

    shapes = [_text(_LEFT - 8, _TOP - 12, "tokens", "end"), _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "turn", "middle")]
    for tokens in _ticks(highest):
        shapes.append(f'<path d="M{_LEFT} {y(tokens)}H{_RIGHT}" stroke="{_GREY}" stroke-opacity=".25"/>')
        shapes.append(_text(_LEFT - 8, y(tokens) + 4, _short(tokens), "end"))
    shapes += [_text(x(turn), _BOTTOM + 20, f"{turn:,}", "middle") for turn in sorted({1, *_ticks(len(turns))} - {0})]
    line = 'fill="none" stroke-width="2" stroke-linejoin="round"'
    shapes += [
        f'<polygon points="{x(1)},{_BOTTOM} {points(seen)} {x(len(turns))},{_BOTTOM}" fill="{_BLUE}" opacity=".18"/>',
        f'<path d="M{_LEFT} {y(bound)}H{_RIGHT}" stroke="{_ORANGE}" stroke-width="1.5" stroke-dasharray="6 4"/>',
        f'<polyline points="{points(whole)}" stroke="{_GREY}" {line}/>',
        f'<polyline points="{points(seen)}" stroke="{_BLUE}" {line}/>',
    ]
    windows = f"{turns[-1].window:,} window{'s' * (turns[-1].window > 1)}"
    labels = [
        (seen[-1], _BLUE, "What the model sees", windows),
        (bound, _ORANGE, "The model's window" if bound == window else "The limit", f"{bound:,} tokens"),
        (whole[-1], _GREY, "What the client sends", f"{whole[-1]:,} tokens"),
    ]
    floor_at = float(_BOTTOM - 8)
    for tokens, colour, name, detail in sorted(labels):
        at = min(y(tokens) + 4, floor_at)
        shapes.append(f'<text x="{_RIGHT + 12}" y="{at:.1f}" fill="{colour}" font-weight="600">{name}</text>')
        shapes.append(f'<text x="{_RIGHT + 12}" y="{at + 17:.1f}" fill="{colour}">{detail}</text>')
        floor_at = at - _LABEL_HEIGHT
    top = min(0, floor(floor_at + _LABEL_HEIGHT - 16))
    title = f"A history of {whole[-1]:,} tokens in {windows} of at most {max(seen):,}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 {top} {_WIDTH} {_HEIGHT - top}" width="{_WIDTH}" '
        f'role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="14" fill="{_GREY}">\n'
        + "\n".join([f"<title>{title}</title>", *shapes, "</svg>\n"])
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'


def _ticks(highest: float) -> range:
    """Up to seven round numbers from 0."""
    unit = 10 ** max(0, floor(log10(highest / 6)))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= highest / 6)
    return range(0, ceil(highest + 0.5), step)


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k" if tokens >= 1e3 else str(tokens)
