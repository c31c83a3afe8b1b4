"""Builds the first command of a session, from settings that the application has chosen."""

from typing import get_args

from msgspec import Raw
from msgspec.structs import replace

from gateway.auth.access import Caller
from stayline import AudioFormat, events
from stayline.events import ga


def opening_of(caller: Caller) -> ga.SessionOpen:
    return caller.grant.opening if caller.grant else ga.SessionOpen(session=events.SessionConfig())


def locking(session: ga.Session, unknown: dict[str, Raw]) -> ga.SessionOpen:
    """Return an opening whose instructions, tools and metadata the caller cannot change."""
    locked = [name for name in get_args(ga.Lockable) if getattr(session, name) is not None]
    opening = ga.SessionOpen(session=session.to_duplex(), locked=locked, unknown=unknown)
    opening.session.check_tools()
    return opening


def with_settings(opening: ga.SessionOpen, **settings: object) -> ga.SessionOpen:
    return replace(opening, session=replace(opening.session, **settings))


def with_formats(
    opening: ga.SessionOpen, input: AudioFormat, output: AudioFormat
) -> ga.SessionOpen:
    return with_settings(
        opening,
        input_audio_format=input.encoding,
        output_audio_format=output.encoding,
        audio=events.AudioConfig(
            input=events.StreamConfig(sample_rate_hz=input.sample_rate),
            output=events.StreamConfig(sample_rate_hz=output.sample_rate),
        ),
    )
