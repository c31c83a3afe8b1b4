"""The transport for a Pipecat bot that runs in a Stayline worker. It needs the extra `pipecat`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipecat.processors.frame_processor import FrameProcessor
from pipecat.runner.types import RunnerArguments
from pipecat.transports.base_transport import BaseTransport, TransportParams

__all__ = ["StaylineRunnerArguments", "StaylineTransport"]

_EVENTS = (
    "on_client_connected",
    "on_client_disconnected",
    "on_first_participant_joined",
    "on_participant_left",
)


@dataclass(kw_only=True)
class StaylineRunnerArguments(RunnerArguments):
    """The argument of `bot`. `session_id` is the call's id, and `body` is its metadata."""

    state: dict[str, Any]
    """The bot's own state, as JSON values. The bot on the next worker gets it back."""
    is_resumed: bool
    """Whether the call began on another worker."""
    has_moved: bool = False
    """Whether the pipeline was stopped because another worker continues the call."""
    _connect: Callable[["StaylineTransport", TransportParams], tuple[Any, Any]]


class StaylineTransport(BaseTransport):
    """Connects a pipeline to its caller. Without `params`, audio is on in both directions."""

    def __init__(self, runner_args: RunnerArguments, params: TransportParams | None = None) -> None:
        super().__init__()
        if not isinstance(runner_args, StaylineRunnerArguments):
            raise TypeError("StaylineTransport works only in `stayline worker --adapter pipecat`")
        if params is None:
            params = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
        if not isinstance(params, TransportParams):
            raise TypeError(f"params must be TransportParams, not {type(params).__name__}")
        if (params.audio_in_channels, params.audio_out_channels) != (1, 1):
            raise ValueError("StaylineTransport takes only mono audio")
        for event in _EVENTS:
            self._register_event_handler(event)
        self._client = {"id": runner_args.session_id}
        self._input, self._output = runner_args._connect(self, params)

    def input(self) -> FrameProcessor:
        return self._input

    def output(self) -> FrameProcessor:
        return self._output

    def get_client_id(self, client: Any) -> str:
        return str(client["id"])

    async def notify_connected(self) -> None:
        await self._call_event_handler("on_client_connected", self._client)
        await self._call_event_handler("on_first_participant_joined", self._client)

    async def notify_disconnected(self) -> None:
        await self._call_event_handler("on_client_disconnected", self._client)
        await self._call_event_handler("on_participant_left", self._client, "leftCall")
