"""The commands that open a session and change its settings."""

from collections.abc import Mapping

from msgspec import Raw
from msgspec.structs import replace

from stayline import Settings, StaylineError, events
from stayline.events.ga import SessionOpen
from workers.dialects.dialect import Dialect
from workers.dialogue import optional_settings, settings
from workers.dialogue.turns.turn_taking import TurnTaking
from workers.state.session_state import State


class SettingsCommands:
    def __init__(self, state: State, turn_taking: TurnTaking, dialect: Dialect) -> None:
        self._state = state
        self._turn = state.turn
        self._turn_taking = turn_taking
        self._dialect = dialect
        self._capabilities = dialect.capabilities

    def open(self, event: SessionOpen) -> None:
        self._turn.locked = list(event.locked)
        self._turn.restricted = self._dialect.is_restricted = event.restricted
        opening = settings.updated(self._state.settings, event.session, self._capabilities)
        self._set(opening, event.unknown)
        self._dialect.announce_settings(self._state.settings, is_opening=True)

    def update(
        self, asked: events.SessionConfig, unknown: Mapping[str, Raw], backend: str | None
    ) -> None:
        """Apply all changes except those to locked settings. Clients send every setting at once."""
        current, error = self._state.settings, None
        wanted = settings.updated(current, asked, self._capabilities)
        if backend:
            formats = {name: getattr(current, name) for name in ("input_format", "output_format")}
            if settings.violated(formats, current, wanted):
                wanted = replace(wanted, **formats)
                error = StaylineError("setting_locked", "Only the caller sets the audio formats")
        elif violated := settings.violated(self._turn.locked, current, wanted):
            allowed = replace(asked, **dict.fromkeys(violated))
            wanted = settings.updated(current, allowed, self._capabilities)
            error = settings.lock_error(violated)
        self._set(wanted, unknown)
        self._dialect.announce_settings(self._state.settings)
        if error is not None:
            raise error

    def _set(self, wanted: Settings, unknown: Mapping[str, Raw]) -> None:
        state, turn = self._state, self._turn
        wanted = optional_settings.with_extra(wanted, unknown, self._dialect)
        optional_settings.warn_if_ignored(wanted, unknown, self._dialect, turn)
        if turn.response is not None and state.own_settings is None and wanted != state.settings:
            # An answer keeps its voice and its instructions to the end, on any worker.
            state.own_settings = state.settings
        if wanted.turn_detection != state.settings.turn_detection:
            turn.idle_since = turn.heard_seconds
        state.settings = wanted
        if self._turn_taking.detection is None and not self._capabilities.handles_overlap:
            turn.forget_speech()
