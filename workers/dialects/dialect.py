"""The dialects' base class. A dialect forwards, rewrites or drops the runtime's duplex events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Protocol

from stayline import Capabilities, Settings, StaylineError, events
from workers.dialects.commands import Command
from workers.dialects.redaction import redacted, redacted_settings


class Listener(Protocol):
    """Gets a session's events before they are rendered for the caller."""

    def emit(self, duplex_events: Iterable[events.ServerEvent]) -> None: ...


class BackendListener(Listener, Protocol):
    def emit_to(self, backend: str, event: events.ServerEvent) -> None: ...

    def error(self, error: StaylineError, command: Command | None) -> None: ...

    def announce_settings(self, settings: Settings) -> None: ...


class Dialect(ABC):
    """Writes a session's events for its caller, and passes them on to `backends`."""

    supersedes: ClassVar[bool]
    """Whether a new response replaces a running one. If not, the new response is refused."""
    max_delta_bytes: ClassVar[int]

    def __init__(
        self,
        session_id: str,
        model: str,
        capabilities: Capabilities,
        write_event: Callable[[events.ServerEvent], None],
    ) -> None:
        self.session_id = session_id
        self.model = model
        self.capabilities = capabilities
        self.write_event = write_event
        """Writes an event without rendering it. Audio deltas are the same in both dialects."""
        self.is_restricted = False
        """Whether the caller holds an untrusted client secret."""
        self.timer: Listener | None = None
        self.backends: BackendListener | None = None
        """Set while the session has a backend."""

    def emit(self, *duplex_events: events.ServerEvent, private: bool = False) -> None:
        """Send events to all parties. `private` events do not go to the caller."""
        if self.timer is not None:
            self.timer.emit(duplex_events)
        if self.backends is not None:
            self.backends.emit(duplex_events)
        if not private:
            self._to_caller(*duplex_events)

    def reply(self, backend: str | None, event: events.ServerEvent) -> None:
        """Send an event to one backend, or with `None` to the caller."""
        if backend is None:
            self._to_caller(event)
        elif self.backends is not None:
            self.backends.emit_to(backend, event)

    def error(self, error: StaylineError, command: Command | None = None) -> None:
        """Report an error to the sender of `command`, or without a command to all parties."""
        if self.backends is not None and (command is None or command.backend):
            self.backends.error(error, command)
        if command is None or command.backend is None:
            self._to_caller(self.error_event(error, command))

    def announce_settings(self, settings: Settings, *, is_opening: bool = False) -> None:
        if self.backends is not None:
            self.backends.announce_settings(settings)
        shown = redacted_settings(settings) if self.is_restricted else settings
        self._to_caller(self.opened(shown) if is_opening else self.updated(shown))

    def _to_caller(self, *duplex_events: events.ServerEvent) -> None:
        for event in self.for_caller(duplex_events):
            self.write_event(event)

    def for_caller(
        self, duplex_events: Iterable[events.ServerEvent]
    ) -> Iterable[events.ServerEvent]:
        return self.rendered(redacted(duplex_events) if self.is_restricted else duplex_events)

    def error_event(self, error: StaylineError, command: Command | None) -> events.Error:
        return events.Error(error=error.to_info(command.event_id if command else None))

    def rendered(self, duplex_events: Iterable[events.ServerEvent]) -> Iterable[events.ServerEvent]:
        return duplex_events

    @abstractmethod
    def initial_settings(self) -> Settings: ...

    @abstractmethod
    def session(self, settings: Settings) -> object:
        """Return the session object that the client sees."""

    @abstractmethod
    def updated(self, settings: Settings) -> events.ServerEvent: ...

    def opened(self, settings: Settings) -> events.ServerEvent:
        """Return the log's first event, which tells the gateway that a worker has the session."""
        return self.updated(settings)

    def wants_transcripts(self, settings: Settings) -> bool:
        return True

    def response_failed(self, error: StaylineError) -> None:
        """Report a response's error, before the `response.done` that holds the same error."""
        self._to_caller(self.error_event(error, None))
