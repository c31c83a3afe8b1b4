"""Fleet-wide metrics. Only one elected gateway at a time exports them."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from broker import Broker
from broker.admin.census import Census, is_reporter, take_census
from broker.records.webhook_queue import Backlog, backlog
from broker.schema.member import State
from stayline import StaylineError

# If Redis is down, a scrape must still return this process's own metrics.
_REDIS_TIMEOUT = 2.0


async def with_fleet_metrics(own: CollectorRegistry, broker: Broker) -> CollectorRegistry:
    with suppress(StaylineError, TimeoutError):
        async with asyncio.timeout(_REDIS_TIMEOUT):
            if broker.ready and await is_reporter(broker.store, broker.process):
                both = CollectorRegistry(auto_describe=True)
                both.register(own)
                store = broker.store
                both.register(_FleetCollector(await take_census(store), await backlog(store)))
                return both
    return own


class _FleetCollector(Collector):
    def __init__(self, census: Census, webhooks: Backlog) -> None:
        self._census = census
        self._webhooks = webhooks

    def collect(self) -> Iterator[Metric]:
        census = self._census
        sessions = _gauge("sessions", "Live sessions", "model", "state")
        slots = _gauge("slots", "Total slots of the serving workers", "model")
        wait = _gauge("queue_oldest_seconds", "Wait of the oldest queued session", "model")
        workers = _gauge("workers", "Live workers", "model", "state")
        gateways = _gauge("gateways", "Live gateways", "state")
        ends = CounterMetricFamily(
            "stayline_fleet_ends", "Sessions that have ended", labels=["model", "outcome"]
        )
        worker_counts = Counter((one.member.model, one.member.state) for one in census.workers)
        for model in census.models:
            name = model.model
            slots.add_metric([name], model.slots)
            wait.add_metric([name], model.longest_wait_ms / 1000)
            for state, count in model.sessions.items():
                sessions.add_metric([name, state], count)
            for outcome, count in model.ended.items():
                ends.add_metric([name, outcome], count)
            for state in get_args(State):
                workers.add_metric([name, state], worker_counts[name, state])
        for state in ("serving", "draining"):
            gateways.add_metric([state], sum(one.member.state == state for one in census.gateways))
        yield from (sessions, slots, wait, workers, gateways, ends)
        waiting, oldest, dropped = self._webhooks
        yield GaugeMetricFamily("stayline_fleet_webhooks", "Undelivered webhooks", waiting)
        yield GaugeMetricFamily(
            "stayline_fleet_webhook_oldest_seconds", "Age of the oldest undelivered webhook", oldest
        )
        yield CounterMetricFamily(
            "stayline_fleet_webhooks_dropped", "Webhooks that were given up", dropped
        )


def _gauge(name: str, help: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"stayline_fleet_{name}", help, labels=labels)
