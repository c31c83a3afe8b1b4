"""The `pipecat` adapter. Pipecat is imported only when the adapter is built."""

from pathlib import Path

from workers.adapters.frameworks.adapter import FrameworkAdapter, require_extra
from workers.adapters.frameworks.bot import Bot
from workers.adapters.frameworks.call import Call


class Pipecat(FrameworkAdapter):
    def __init__(self, bot: Path, version: str = "") -> None:
        require_extra("pipecat", "pipecat")
        from workers.adapters.frameworks.pipecat.loading import load_bot

        self.version = version
        self._entry_point = load_bot(bot)

    def new_bot(self, call: Call) -> Bot:
        from workers.adapters.frameworks.pipecat.bot import PipecatBot

        return PipecatBot(call, self._entry_point)
