"""Makes room for new calls, by ending detached sessions that will probably never be resumed.

A client that cannot resume calls again after it loses its socket. Its old session would keep a slot
and a place in its tenant's quota for the whole grace period. So a new call that lacks either one
ends such a session. Only the new call's own tenant is affected, because a client that has not yet
shown that it resumes might still do so.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from broker.concurrency.background_tasks import Spawn
from broker.connection.errors import gather_available
from broker.schema import messages
from broker.schema.keys import lex_range
from broker.schema.lease import new_owner
from broker.sessions.attachment import Attachment
from broker.sessions.model_queue import look_at_shards
from broker.store import Store
from stayline import StaylineError

_POLL = 0.1
# The time for a worker to free a slot and claim the next session. A call that is still queued after
# that may end another session, because the slot can go to a call that is ahead of it.
_REPEAT_AFTER = 1.0
_MAX_CANDIDATES = 256


class Displacer:
    def __init__(self, store: Store, process: str, spawn: Spawn) -> None:
        self._store = store
        self._process = process
        self._spawn = spawn
        # New sessions that may still be queued, and when each may next end a session.
        self._waiting: dict[Attachment, float] = {}
        self._is_polling = False

    async def free_quota(self, tenant: str, model: str) -> bool:
        """End one of the tenant's sessions, if possible one of this model, which frees a slot too.
        Return whether there was a session to end."""
        for bounds in (_of_model(tenant, model), lex_range(tenant)):
            if await self._end_first(await self._candidates(bounds), for_slot=False):
                return True
        return False

    def watch(self, attachment: Attachment) -> None:
        """Free a slot for this new session if it is queued because its model has no free slot."""
        self._waiting[attachment] = time.monotonic() + _POLL
        if not self._is_polling:
            self._is_polling = True
            self._spawn(self._poll)

    async def _poll(self) -> None:
        try:
            while self._waiting:
                await asyncio.sleep(_POLL)
                for (tenant, model), attachments in self._due().items():
                    with suppress(StaylineError):
                        await self._free_slots(tenant, model, attachments)
        finally:
            self._is_polling = False

    def _due(self) -> dict[tuple[str, str], list[Attachment]]:
        due, now = defaultdict(list), time.monotonic()
        for attachment, due_at in list(self._waiting.items()):
            lease = attachment.lease
            if attachment.loss is not None or lease.term:
                del self._waiting[attachment]
            elif due_at <= now:
                due[lease.tenant, lease.model].append(attachment)
        return due

    async def _free_slots(self, tenant: str, model: str, attachments: list[Attachment]) -> None:
        if not (candidates := await self._candidates(_of_model(tenant, model))):
            return
        look = messages.Look(process=self._process, used=0, slots=0, at_least=0)
        if any(offer.free for offer in await look_at_shards(self._store, model, look)):
            return
        # Read every lease first. A slot that is freed below can go to any of these sessions.
        attachments = attachments[: len(candidates)]
        leases = await asyncio.gather(*(self._store.lease(one.session_id) for one in attachments))
        for attachment, lease in zip(attachments, leases, strict=True):
            if lease.term:
                del self._waiting[attachment]
            else:
                await self._end_first(candidates, for_slot=True)
                self._waiting[attachment] = time.monotonic() + _REPEAT_AFTER

    async def _candidates(self, bounds: tuple[str, str]) -> list[str]:
        """Return entries of the `displaceable` sets, with the longest detached first."""
        page = (*bounds, "BYLEX", "LIMIT", 0, _MAX_CANDIDATES)
        found = await gather_available(
            self._store.command("ZRANGE", shard.displaceable, *page)
            for shard in self._store.reachable()
        )
        entries = (entry.decode() for entries in found for entry in entries)
        return sorted(entries, key=lambda entry: entry.split()[-2])

    async def _end_first(self, candidates: list[str], *, for_slot: bool) -> bool:
        """Take entries off the list until one session has been ended."""
        while candidates:
            entry = candidates.pop(0)
            displace = messages.Displace(entry=entry, owner=new_owner(), for_slot=for_slot or None)
            call = messages.End(session=entry.split()[-1], reason="displaced", displace=displace)
            if (await self._store.attempt(call)).outcome == "ok":
                return True
        return False


def _of_model(tenant: str, model: str) -> tuple[str, str]:
    """Return the BYLEX bounds of the entries `TENANT/MODEL DETACHED_AT SESSION`."""
    return f"[{tenant}/{model} ", f"({tenant}/{model}!"
