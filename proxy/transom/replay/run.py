"""A whole replay."""

from collections.abc import Callable
from typing import NamedTuple

from transom.config.routes import route_for
from transom.config.sources import Settings
from transom.errors import Problem, SetupError
from transom.replay.costs import Comparison, compare
from transom.replay.player import open_player
from transom.replay.recording import Recording


class ReplayResult(NamedTuple):
    comparison: Comparison
    last_request: bytes
    """What the model answered in the last turn."""


async def run_replay(recording: Recording, settings: Settings, turns: int, advance: Callable[[], None]) -> ReplayResult:
    route = route_for(settings, recording.whole.params.model)
    if not route.settings.enabled:
        raise SetupError(f"{route.sources['enabled']} has enabled = false, so Transom would change nothing.")
    with open_player(route, recording.api) as player:
        played = []
        try:
            first = await player.preview(recording, recording.replies[0])
            prices = await player.prices(recording)
            seconds = player.model.cache_seconds = prices.lifetime or route.settings.cache_seconds
            if first.limits is None:
                why = first.untouched_because or "the model's context window is not known"
                raise SetupError(f"Nothing would roll over: {why}. Set --context-window, such as 32k.")
            for reply in recording.replies[:turns]:
                played.append(await player.play(recording, reply))
                advance()
            await player.finish()
        except Problem as problem:
            raise SetupError(f"Turn {len(played) + 1} cannot be replayed: {problem.message}") from None
        comparison = compare(recording, played, player.meter, first.context_window, first.limits.limit, prices, seconds)
        return ReplayResult(comparison, player.model.last_body)
