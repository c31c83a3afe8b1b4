from typing import Any, get_args

import anyio
import click

from broker import join
from stayline import PoolAdapter
from stayline_cli.flags import COUNT, ModelName, Percent, Seconds, adapter_options, flag
from stayline_cli.server import Server, ServerFlags, server_flags
from workers import loader
from workers.audio.end_of_turn import EndOfTurn
from workers.audio.smart_turn import REPOSITORY, SmartTurn
from workers.audio.vad import Choice
from workers.worker import Worker, WorkerSettings

_DEFAULTS = WorkerSettings(model="")


@click.command()
@flag("--adapter", required=True, help=f"{loader.CHOICES}.")
@adapter_options
@flag(
    "--model",
    type=ModelName(),
    show_default="the adapter's name in lower case",
    help="The model name that clients request.",
)
@flag("--slots", type=COUNT, default=_DEFAULTS.slots, help="Maximum concurrent sessions.")
@flag(
    "--weight",
    type=Percent(),
    show_default="a share in proportion to --slots",
    help="The percentage of the model's new sessions to take, such as 5 for a canary.",
)
@flag(
    "--step-timeout",
    type=Seconds(least=0.1),
    default=_DEFAULTS.step_timeout,
    help="Treat the model as hung if one call into the adapter takes longer than this.",
)
@flag(
    "--vad",
    type=click.Choice(get_args(Choice)),
    default=_DEFAULTS.vad,
    help="The voice activity detector. `auto` is Silero. `light` needs less CPU.",
)
@flag(
    "--turn-model",
    metavar="SOURCE",
    show_default=f"{REPOSITORY}, loaded when first needed",
    help="The end-of-turn model for semantic_vad: an ONNX file, a hub repository, or `none`.",
)
@flag(
    "--max-cache-size",
    type=click.IntRange(0),
    default=_DEFAULTS.max_cache_size,
    help="The largest session cache, in bytes, to transfer in a handover. 0 disables transfers.",
)
@server_flags(admin_port=9081)
def worker(
    adapter: str,
    options: dict[str, str],
    model: str | None,
    slots: int,
    weight: float | None,
    step_timeout: float,
    vad: Choice,
    turn_model: str | None,
    max_cache_size: int,
    **common: Any,
) -> None:
    """Start a worker, which loads a model and runs its sessions."""
    server = Server(flags := ServerFlags(**common), "worker")

    async def main() -> None:
        built = loader.build(adapter, options)
        # Connect to Redis first, so that a wrong URL fails before the weights load.
        async with server.store() as store:
            settings = WorkerSettings(
                model=model or loader.default_model(adapter),
                slots=slots,
                weight=weight,
                step_timeout=step_timeout,
                vad=vad,
                end_of_turn=_end_of_turn(turn_model),
                max_cache_size=max_cache_size,
                drain_timeout=flags.drain_timeout,
            )
            await loader.load(built, settings.load_context)
            async with (
                join(
                    store,
                    flags.name,
                    liveness_timeout=flags.liveness_timeout,
                    stall_limit=step_timeout,
                    model=settings.model,
                    slots=slots,
                    rewrite_window=flags.rewrite_window,
                    max_lag=flags.max_lag,
                    is_pool=isinstance(built, PoolAdapter),
                ) as broker,
                anyio.create_task_group() as tasks,
            ):
                service = Worker(broker, built, settings, tasks)
                await server.serve(service, broker, model=settings.model, slots=slots)
                tasks.cancel_scope.cancel()

    server.run(main)


def _end_of_turn(source: str | None) -> EndOfTurn:
    if source is None:
        return EndOfTurn(REPOSITORY)
    return EndOfTurn(None if source == "none" else SmartTurn(source))
