"""Everything that a program written against the release can use is still there."""

import asyncio

import aiohttp

from tests.release import surface
from tests.release.released import HERE, RELEASE
from tests.release.scraping import metrics
from tests.support.wire import UPGRADE

# These released defaults refused calls at a delay that no caller could hear, and cut off calls in a
# deploy.
RELEASED = (
    (HERE / f"{RELEASE}-surface.txt")
    .read_text()
    .replace("--max-lag defaults to 0.005", "--max-lag defaults to 0.02")
    .replace("gateway --drain-timeout defaults to 25", "gateway --drain-timeout defaults to 3600")
    .splitlines()
)


def missing(present, *kinds):
    released = {fact for fact in RELEASED if fact.startswith(kinds)}
    assert released
    return sorted(released - set(present))


def test_every_export_keeps_its_members_and_arguments():
    assert missing(surface.exports(), "export", "member", "function", "argument", "event") == []


def test_every_command_keeps_its_flags():
    assert missing(surface.flags(), "command", "flag") == []


async def test_every_metric_keeps_its_name_type_and_labels(stack):
    assert missing(await metrics(stack), "metric") == []


async def test_every_route_answers(stack, site):
    gateway, worker = await asyncio.gather(stack.gateway(), stack.worker("echo"))
    public, admin = gateway.url.replace("ws", "http", 1), gateway.admin
    session = (await site.open(gateway.url, "echo")).session_id
    probes = ("healthz", "readyz", "metrics")
    routes = [
        ("GET", f"{public}/v1/models"),
        ("POST", f"{public}/v1/realtime/client_secrets"),
        *(("GET", f"{node.admin}/{path}") for node in (gateway, worker) for path in probes),
        *(("GET", f"{admin}/{path}") for path in ("", "stayline.js", "api/fleet", "api/sessions")),
        ("GET", f"{admin}/api/sessions/{session}"),
        ("POST", f"{admin}/api/sessions/{session}/close"),
    ]
    drains = [f"{admin}/api/workers/{worker.name}", f"{admin}/api/gateways/{gateway.name}"]
    async with aiohttp.ClientSession(headers={"Origin": admin}) as http:
        async with http.get(f"{public}/v1/realtime?duplex=1", headers=UPGRADE) as response:
            assert response.status == 101
        for method, url in (*routes, *(("POST", f"{url}/drain") for url in drains)):
            async with http.request(method, url, json={} if method == "POST" else None) as response:
                assert response.status == 200, url
