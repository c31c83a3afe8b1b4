"""Pools: workers that serve requests from other workers' adapters."""

from abc import abstractmethod
from collections.abc import AsyncIterator

from stayline._adapter import Adapter
from stayline._contexts import RequestContext, ResponseContext
from stayline._conversation import Chunk
from stayline._errors import StaylineError


class PoolAdapter(Adapter):
    """The base class for one stage of a model, which other adapters use through `Session.pool`.

    The pool's name is its workers' `--model`. Each call that uses the pool has a session on one of
    those workers, so `on_open`, `on_close`, `export_cache` and `import_cache` work as for a call.
    """

    @abstractmethod
    def handle(self, context: RequestContext) -> AsyncIterator[bytes]:
        """Yield the outputs of one request. Write this method as an async generator.

        The generator is cancelled when the requester stops reading. An exception fails only this
        request. During long work, yield `b""` regularly. It sends nothing.
        """

    async def respond(self, context: ResponseContext) -> AsyncIterator[Chunk]:
        """Override this to serve the tenants whose keys name the pool."""
        raise StaylineError("not_callable", "This pool serves only other workers")
        yield
