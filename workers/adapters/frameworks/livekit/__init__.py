"""The `livekit` adapter. LiveKit Agents is imported only when the adapter is built."""

from pathlib import Path

from workers.adapters.frameworks.adapter import FrameworkAdapter, require_extra
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call


class LiveKit(FrameworkAdapter):
    def __init__(self, agent: Path, version: str = "") -> None:
        require_extra("livekit", "livekit.agents")
        from workers.adapters.frameworks.livekit.loading import load_program

        self.version = version
        self._program = load_program(agent)

    def new_bot(self, call: Call) -> Bot:
        from workers.adapters.frameworks.livekit.bot import LiveKitBot

        return LiveKitBot(call, self._program)
