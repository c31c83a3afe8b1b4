"""The name of every Redis key. docs/reference/redis.md says what each key holds."""

import re
import secrets

from broker.schema.lease import Counter, Route
from stayline import StaylineError

MODEL_NAME = r"[\w./:@+-]{1,128}"
_SESSION_ID = re.compile(r"sess_(0|[1-9][0-9]{0,3})_[0-9a-f]{24}")


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[\w.:-]+", prefix):
        raise StaylineError("invalid_prefix", "A prefix may have only letters, digits and _ . : -")


def layout_key(prefix: str) -> str:
    return f"{prefix}:layout"


def new_session_id(shard: int) -> str:
    return f"sess_{shard}_{secrets.token_hex(12)}"


def shard_of(session_id: str) -> int | None:
    match = _SESSION_ID.fullmatch(session_id)
    return int(match[1]) if match else None


def new_process_id(name: str) -> str:
    """Add a random suffix, so that a process restarted under the same name inherits no leases."""
    return f"{name}@{secrets.token_hex(4)}"


def process_name(process_id: str) -> str:
    return process_id.rpartition("@")[0]


def lex_range(owner: str) -> tuple[str, str]:
    """Return the BYLEX bounds that select the `OWNER/...` members of a sorted set."""
    return f"[{owner}/", f"({owner}0"


class ShardKeys:
    """One shard's keys. They share a hash tag, so one script may touch any of them."""

    def __init__(self, prefix: str, number: int) -> None:
        self.number = number
        self._base = f"{prefix}:{{{number}}}"
        self.shard = f"{self._base}:shard"
        self.deadlines = f"{self._base}:deadlines"
        self.processes = f"{self._base}:processes"
        self.fleet = f"{self._base}:fleet"
        self.present = f"{self._base}:present"
        self.holdings = f"{self._base}:holdings"
        self.tenancies = f"{self._base}:tenancies"
        self.displaceable = f"{self._base}:displaceable"
        self.opens = f"{self._base}:opens"
        self.mints = f"{self._base}:mints"
        self.ended = f"{self._base}:ended"
        self.totals = f"{self._base}:totals"
        self.webhooks = f"{self._base}:webhooks"
        self.webhook_schedule = f"{self._base}:webhook_schedule"
        self.of_webhooks = [self.webhooks, self.webhook_schedule, self.totals]
        self.reporter = f"{self._base}:reporter"
        self.all_workers = self.presence("")
        """The pub/sub channel that every worker subscribes to, in addition to its own."""
        self.missing_key = self.feed(None)
        """A key that never exists."""
        self.of_fleet = [self.shard, self.processes, self.fleet, self.present]

    def lease(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:lease"

    def commands(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:commands"

    def events(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:events"

    def of_writer(self, session_id: str, counter: Counter) -> tuple[str, str]:
        log = self.commands if counter == "generation" else self.events
        return self.lease(session_id), log(session_id)

    def checkpoint(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:checkpoint"

    def cache(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:cache"

    def timeline(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:timeline"

    def summary(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:summary"

    def transcript(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:transcript"

    def backends(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:backends"

    def backend_commands(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:backend_commands"

    def backend_events(self, session_id: str) -> str:
        return f"{self._base}:session:{session_id}:backend_events"

    def of_record(self, session_id: str) -> list[str]:
        """Return the keys for a commit that has a `Record`."""
        return [self.transcript(session_id), self.backend_events(session_id), *self.of_webhooks]

    def detached(self, model: str) -> str:
        return f"{self._base}:detached:{model}"

    def queue(self, model: str) -> str:
        return f"{self._base}:queue:{model}"

    def bell(self, model: str) -> str:
        return f"{self._base}:bell:{model}"

    def loads(self, model: str) -> str:
        return f"{self._base}:loads:{model}"

    def orders(self, process_id: str) -> str:
        return f"{self._base}:orders:{process_id}"

    def acks(self, order_id: str) -> str:
        return f"{self._base}:acks:{order_id}"

    def secret(self, digest: str) -> str:
        return f"{self._base}:secret:{digest}"

    def phone_call(self, digest: str) -> str:
        return f"{self._base}:phone:{digest}"

    def presence(self, process_id: str) -> str:
        """The name of a pub/sub channel, not of a key."""
        return f"{self._base}:presence:{process_id}"

    def feed(self, process_id: str | None) -> str:
        """`None` gives a placeholder key, because scripts take their keys by position."""
        return f"{self._base}:feed:{process_id or ''}"

    def of_session(self, session_id: str, route: Route) -> list[str]:
        """Return the keys for a control call, in the order that lua/lib/lease.lua expects."""
        return [
            self.lease(session_id),
            self.commands(session_id),
            self.events(session_id),
            self.checkpoint(session_id),
            self.shard,
            self.deadlines,
            self.processes,
            self.holdings,
            self.fleet,
            self.queue(route.model),
            self.bell(route.model),
            self.feed(route.gateway),
            self.feed(route.worker),
            self.detached(route.model),
            self.tenancies,
            self.opens,
            self.cache(session_id),
            self.timeline(session_id),
            self.summary(session_id),
            self.ended,
            self.totals,
            self.displaceable,
        ]

    def more_of_session(self, session_id: str) -> list[str]:
        """Return the keys that follow `of_session`, for a script that needs them."""
        return [
            self.transcript(session_id),
            self.backend_events(session_id),
            self.webhooks,
            self.webhook_schedule,
            self.backends(session_id),
            self.backend_commands(session_id),
        ]
