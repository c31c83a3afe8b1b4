"""`stayline workers` and `stayline gateways`."""

import asyncio
import time
from collections.abc import Sequence

import click

from broker import Store, open_store
from broker.fleet import members
from broker.fleet.members import Action, Order
from broker.schema.member import Role
from stayline_cli import views
from stayline_cli.flags import Seconds, flag, json_flag, redis_flags
from stayline_cli.running import asynchronous
from stayline_cli.terminal import ProgressLine, show_json, show_table

_POLL = 0.05
_WORKER_COLUMNS = (
    "name",
    "model",
    "state",
    "slots",
    "used",
    "version",
    "adapter_version",
    "weight",
)


def _list_command(role: Role, columns: Sequence[str]) -> click.Command:
    @click.command("list", help=f"List the live {role}s.")
    @redis_flags
    @json_flag
    @asynchronous
    async def command(redis: str, prefix: str, as_json: bool) -> None:
        async with open_store(redis, prefix=prefix, create=False) as store:
            listed = await members.list_live(store, role)
        rows = [
            {column: fields[column] for column in columns}
            for fields in map(views.of_member, listed)
        ]
        if as_json:
            show_json(rows)
        else:
            show_table(columns, rows)

    return command


def _order_command(role: Role, action: Action, help: str) -> click.Command:
    @click.command(action, help=help)
    @click.argument("names", metavar="NAME...", nargs=-1)
    # --all has no environment variable, so that a forgotten variable cannot drain the whole fleet.
    @click.option("--all", "all_processes", is_flag=True, help=f"Select every live {role}.")
    @flag("--timeout", type=Seconds(), default=60, help="How long to wait for the replies.")
    @redis_flags
    @asynchronous
    async def command(
        names: tuple[str, ...], all_processes: bool, timeout: float, redis: str, prefix: str
    ) -> int:
        if bool(names) == all_processes:
            raise click.UsageError(f"Give either a {role}'s NAME or --all.")
        async with open_store(redis, prefix=prefix, create=False) as store:
            chosen = members.named(await members.list_live(store, role), names, role)
            order = await members.give_order(store, action, list(chosen), timeout)
            return 0 if await _await_acks(store, order, chosen, timeout) else 1

    return command


async def _await_acks(store: Store, order: Order, chosen: dict[str, str], timeout: float) -> bool:
    waiting, all_ok, deadline = dict(chosen), True, time.monotonic() + timeout
    with ProgressLine() as progress:
        while True:
            for process, ack in (await members.acks(store, order)).items():
                if name := waiting.pop(process, None):
                    progress.say(f"{name}: {'' if ack.ok else 'failed: '}{ack.detail}")
                    all_ok &= ack.ok
            if not waiting:
                return all_ok
            names = ", ".join(waiting.values())
            if time.monotonic() >= deadline:
                # StaylineError would truncate the message, and every name must be shown.
                raise click.ClickException(f"No reply within {timeout:g} s from {names}")
            progress.update(
                f"{len(chosen) - len(waiting)} of {len(chosen)} replied;", f"waiting for {names}"
            )
            await asyncio.sleep(_POLL)


workers = click.Group(
    "workers",
    help="List and drain workers, put them to sleep and wake them.",
    commands=[
        _list_command("worker", _WORKER_COLUMNS),
        _order_command("worker", "drain", "Make workers hand over their sessions and exit."),
        _order_command("worker", "sleep", "Make workers hand over sessions and free the GPU."),
        _order_command("worker", "wake", "Make sleeping workers serve again."),
    ],
)

gateways = click.Group(
    "gateways",
    help="List and drain gateways.",
    commands=[
        _list_command("gateway", ("name", "state", "sessions", "version")),
        _order_command("gateway", "drain", "Make gateways move their clients away and exit."),
    ],
)
