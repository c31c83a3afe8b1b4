"""Passwords and tokens that change while a process runs."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from redis.credentials import CredentialProvider
from structlog.testing import capture_logs

from broker import open_store
from broker.connection import credentials, topology
from broker.connection.endpoint import Endpoint
from broker.connection.link import Link
from broker.connection.topology import open_topology
from stayline import StaylineError
from tests.support.callers import all_hear_more, calling
from tests.support.fleets import echo_fleet
from tests.support.redises import many_redises
from tests.support.rewriting import rewriting
from tests.support.waiting import until

FIRST, SECOND = "first-s3cret", "second-s3cret"
ALL = ("on", "~*", "&*", "+@all")


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(topology, "_RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(credentials, "_PROVIDER_SECONDS", 0.01)


@pytest.fixture
async def server():
    async with many_redises() as redises:
        server = await redises.server()
        await server.call("ACL", "SETUSER", "calls", f">{FIRST}", *ALL)
        yield server


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "password").write_text(FIRST)
    return file


def with_file(url, file):
    return f"{url.replace('://', '://calls@')}?password_file={file}"


@asynccontextmanager
async def link_to(url, provider=None):
    async with open_topology(Endpoint(url, provider)) as found, Link(found, "", "doctor") as link:
        yield link


async def error_of(url, provider=None):
    with pytest.raises(StaylineError) as raised:
        async with link_to(url, provider) as link:
            await link.call(("PING",))
    assert "s3cret" not in raised.value.message
    return raised.value.message


class Tokens(CredentialProvider):
    def __init__(self, *login):
        self.login = login

    def get_credentials(self):
        if isinstance(self.login, Exception):
            raise self.login
        return self.login


async def test_calls_continue_when_the_old_token_expires(server, file):
    """A managed Redis closes each connection whose last token expires, so none may keep it."""
    tokens = {}

    def note_token(pipe, request):
        for token in (FIRST, SECOND):
            if token.encode() in request:
                tokens[pipe] = token
        return request

    async with (
        rewriting(server, note_token) as managed,
        echo_fleet(with_file(managed.url, file)) as fleet,
        calling(fleet.urls, 4) as callers,
    ):
        await server.call("ACL", "SETUSER", "calls", f">{SECOND}")
        file.write_text(SECOND)
        await until(lambda: all(tokens.get(pipe) == SECOND for pipe in managed.connections))
        await server.call("ACL", "SETUSER", "calls", f"<{FIRST}")
        await all_hear_more(callers)
        await fleet.check_nobody_moved(callers)
        assert await fleet.total("stayline_redis_failures_total") == 0
        assert "rejected_calls=0,failed_calls=0" in (await server.info())["cmdstat_auth"]
        lines = [line for child in fleet.stack.children for line in child.lines]
        assert not [line for line in lines if "s3cret" in line]


async def test_idle_blocked_and_subscribed_links_move_to_a_providers_new_login(server):
    """Deleting a user closes exactly the connections that are still logged in as that user."""
    await server.call("ACL", "SETUSER", "next", f">{SECOND}", *ALL)
    tokens, counts = Tokens("calls", FIRST), set()

    async def keep_reading(link):
        while True:
            read = ("XREAD", "BLOCK", 20, "STREAMS", "none", "$")
            assert await link.pipeline([read, ("ECHO", "x")], blocks_for=1) == [None, b"x"]

    async def stay_subscribed(link):
        while await link.is_quiet_for(0.02):
            assert await link.call(("PING",)) == [b"pong", b""]

    async def all_have_moved():
        counts.add((await server.call("PUBSUB", "SHARDNUMSUB", "here"))[1])
        return "user=calls" not in await server.call("CLIENT", "LIST")

    async with (
        open_topology(Endpoint(server.url, tokens)) as found,
        Link(found, "", "control") as idle,
        Link(found, "", "feed") as blocked,
        Link(found, "", "presence") as subscribed,
    ):
        ids = [await link.call(("CLIENT", "ID")) for link in (idle, blocked)]
        await subscribed.call(("SSUBSCRIBE", "here"))
        tasks = [
            asyncio.create_task(j) for j in (keep_reading(blocked), stay_subscribed(subscribed))
        ]
        tokens.login = ("next", SECOND)
        await until(all_have_moved)
        await server.call("ACL", "DELUSER", "calls")
        assert await idle.call(("CLIENT", "ID")) == ids[0]
        assert await server.call("CLIENT", "LIST", "ID", ids[1])
        assert await all_have_moved()
        assert 0 not in counts
        assert [task.cancel() for task in tasks] == [True, True]
        await asyncio.wait(tasks)


def by_rename(file):
    (new := file.with_name("new")).write_text(SECOND)
    new.replace(file)


def as_kubernetes_does(file):
    """The file is a link into `..data`, which is a link to a folder that each update replaces."""
    (folder := file.with_name("..2")).mkdir()
    (folder / file.name).write_text(SECOND)
    file.with_name("..new").symlink_to(folder.name)
    file.with_name("..new").replace(file.with_name("..data"))


@pytest.mark.parametrize("update", [by_rename, as_kubernetes_does])
async def test_a_file_can_be_replaced(server, file, update):
    file.with_name("..1").mkdir()
    file.replace(file.with_name("..1") / file.name)
    file.with_name("..data").symlink_to("..1")
    file.symlink_to(f"..data/{file.name}")
    async with link_to(with_file(server.url, file)) as link:
        await server.call("ACL", "SETUSER", "calls", "resetpass", f">{SECOND}")
        update(file)
        assert await link.call(("ACL", "WHOAMI")) == b"calls"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.write_text(""), "It is empty"),
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.write_text(SECOND), "invalid username-password pair"),
    ],
    ids=["empty", "missing", "ahead of Redis"],
)
async def test_the_last_good_password_is_kept_while_the_file_is_unusable(
    server, file, spoil, cause
):
    async def logins():
        counts = dict(part.split("=") for part in (await server.info())["cmdstat_auth"].split(","))
        return int(counts["calls"]) - int(counts["failed_calls"])

    async with link_to(with_file(server.url, file)) as link:
        opened = await link.call(("CLIENT", "ID"))
        with capture_logs() as logs:
            spoil(file)
            await until(lambda: logs)
            assert await link.call(("CLIENT", "ID")) == opened
            link.close()
            assert await link.call(("CLIENT", "ID")) != opened
        (warning,) = logs
        assert cause in warning["cause"]
        assert str(file) in warning["cause"]
        assert "s3cret" not in str(warning)
        before = await logins()
        await server.call("ACL", "SETUSER", "calls", "resetpass", f">{SECOND}")
        file.write_text(SECOND)

        async def has_renewed():
            return await logins() > before

        await until(has_renewed)


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", "\ufeff{}\r\n", "\n{}\n\n"])
async def test_line_ends_and_a_byte_order_mark_are_no_part_of_the_password(server, file, form):
    file.write_bytes(form.format(FIRST).encode())
    async with open_store(with_file(server.url, file)) as store:
        assert await store.command("ACL", "WHOAMI") == b"calls"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FIRST.encode("utf-16"), "not UTF-8"),
        (FIRST.encode("utf-16-le"), "not UTF-8"),
        (f"{FIRST} \n".encode(), "ends with a space"),
        (f'"{FIRST}"\n'.encode(), "quotes"),
        (f"# Redis\n{FIRST}\n".encode(), "more than one line"),
    ],
)
async def test_the_error_says_what_is_wrong_with_the_file(server, file, content, cause):
    file.write_bytes(content)
    message = await error_of(with_file(server.url, file))
    assert cause in message
    assert str(file) in message


async def test_a_server_that_quotes_the_password_does_not_get_it_into_the_error(file):
    async with many_redises() as redises:
        server = await redises.server("--rename-command", "AUTH", "other")
        assert "unknown command 'AUTH'" in await error_of(with_file(server.url, file))


async def test_a_provider_that_fails_or_hangs_later_disturbs_no_link(server):
    tokens, hanging, may_return = Tokens(FIRST), threading.Event(), threading.Event()
    async with link_to(server.url.replace("://", "://calls@"), tokens) as link:
        with capture_logs() as logs:
            tokens.login = OSError(f"No reply to ?secret={FIRST}")
            await until(lambda: logs)
        assert logs[0]["cause"].endswith("raised OSError")
        tokens.get_credentials = lambda: (hanging.set(), may_return.wait(30))
        await until(hanging.is_set)
        assert await link.call(("ACL", "WHOAMI")) == b"calls"
    may_return.set()


async def test_a_provider_is_asked_again_after_a_call_that_never_returns(server, monkeypatch):
    monkeypatch.setattr("broker.connection.credentials._PROVIDER_TIMEOUT", 0.5)
    monkeypatch.setattr("broker.connection.credentials._PROVIDER_STUCK_SECONDS", 0.1)
    tokens, calls, may_return = Tokens(FIRST), [], threading.Event()
    async with link_to(server.url.replace("://", "://calls@"), tokens):
        tokens.get_credentials = lambda: (calls.append(1), may_return.wait(30))
        await until(lambda: len(calls) > 1)
    may_return.set()


@pytest.mark.parametrize(
    ("login", "cause"),
    [
        (KeyError(FIRST), "raised KeyError"),
        (FIRST, "must return (password,) or (user, password)"),
        (("calls", ""), "must return"),
        (("calls", SECOND), "invalid username-password pair"),
    ],
)
async def test_the_error_says_what_is_wrong_with_a_provider(server, login, cause):
    (tokens := Tokens()).login = login
    assert cause in await error_of(server.url, tokens)


async def test_a_provider_excludes_a_password_in_the_url(server, file):
    assert "must have no password" in await error_of(with_file(server.url, file), Tokens(FIRST))
    assert "must have a get_credentials" in await error_of(server.url, FIRST)


async def test_open_store_takes_a_provider(server):
    async with open_store(server.url, credential_provider=Tokens("calls", FIRST)) as store:
        assert await store.command("ACL", "WHOAMI") == b"calls"


async def test_a_cancellation_that_coincides_with_the_providers_answer_is_not_lost():
    provided = credentials.Provided(None, Tokens(FIRST))
    task = asyncio.create_task(provided.refresh())
    await asyncio.sleep(0)
    provided._request.result()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
