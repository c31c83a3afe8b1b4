"""Stayline's public API: the client, the adapter interface, events and errors."""

from importlib import import_module
from typing import TYPE_CHECKING

from stayline import events
from stayline._adapter import Adapter
from stayline._agent import Agent, ToolCall, tool
from stayline._audio import Audio, AudioFormat, Encoding
from stayline._contexts import (
    CacheContext,
    CloseContext,
    InputContext,
    InterruptContext,
    LoadContext,
    PlaybackContext,
    Pool,
    Progress,
    RequestContext,
    ResponseContext,
    RestoreContext,
    Session,
    SessionContext,
    SnapshotContext,
    TranscriptionContext,
)
from stayline._conversation import (
    Capabilities,
    Chunk,
    Eagerness,
    FunctionCall,
    Incomplete,
    InputTranscript,
    Item,
    ItemStatus,
    Modality,
    Role,
    Settings,
    Text,
    Tool,
    ToolChoice,
    Transcription,
    TurnDetection,
    Usage,
)
from stayline._errors import (
    ConnectionFailed,
    EngineDead,
    ErrorInfo,
    EventGap,
    SessionEnded,
    StaylineError,
)
from stayline._pools import PoolAdapter

if TYPE_CHECKING:
    from stayline._client import Call, connect
    from stayline._sidecar import Sidecar, sidecar
else:

    def __getattr__(name: str) -> object:
        """Import the client and the sidecar on first use, because aiohttp is slow to import."""
        if name in ("Call", "connect"):
            return getattr(import_module("stayline._client"), name)
        if name in ("Sidecar", "sidecar"):
            return getattr(import_module("stayline._sidecar"), name)
        raise AttributeError(f"module 'stayline' has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "Adapter",
    "Agent",
    "Audio",
    "AudioFormat",
    "CacheContext",
    "Call",
    "Capabilities",
    "Chunk",
    "CloseContext",
    "ConnectionFailed",
    "Eagerness",
    "Encoding",
    "EngineDead",
    "ErrorInfo",
    "EventGap",
    "FunctionCall",
    "Incomplete",
    "InputContext",
    "InputTranscript",
    "InterruptContext",
    "Item",
    "ItemStatus",
    "LoadContext",
    "Modality",
    "PlaybackContext",
    "Pool",
    "PoolAdapter",
    "Progress",
    "RequestContext",
    "ResponseContext",
    "RestoreContext",
    "Role",
    "Session",
    "SessionContext",
    "SessionEnded",
    "Settings",
    "Sidecar",
    "SnapshotContext",
    "StaylineError",
    "Text",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "Transcription",
    "TranscriptionContext",
    "TurnDetection",
    "Usage",
    "connect",
    "events",
    "sidecar",
    "tool",
]
