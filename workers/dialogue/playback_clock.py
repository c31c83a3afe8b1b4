"""Estimates how much of the answers' audio the client has yet to play.

A response is often generated long before its audio has been played, and most clients never report
their progress. The estimate assumes that the client plays audio as soon as it can.
"""

import time

from workers.state.session_state import State


def unplayed_seconds(state: State) -> float:
    position = state.position
    by_input = position.playback_ends_heard - state.turn.heard_seconds
    return max(min(by_input, position.playback_ends_at - time.time()), 0)


def add_unplayed(state: State, seconds: float) -> None:
    position = state.position
    position.playback_ends_at = round(max(position.playback_ends_at, time.time()) + seconds, 3)
    if state.settings.turn_detection is not None:
        start = max(position.playback_ends_heard, state.turn.heard_seconds)
        position.playback_ends_heard = round(start + seconds, 3)


def set_unplayed(state: State, seconds: float) -> None:
    if state.position.playback_ends_at:
        state.position.playback_ends_at = state.position.playback_ends_heard = 0
        add_unplayed(state, seconds)
