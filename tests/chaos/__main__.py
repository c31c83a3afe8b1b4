"""The command behind `make chaos`: a long run of random faults."""

import json
import random
import sys
from pathlib import Path

import click

from stayline_cli.running import asynchronous
from tests.chaos.checker import counts, violations
from tests.chaos.history import History
from tests.chaos.run import run


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), show_default="random")
@click.option("--faults", type=click.IntRange(1), default=1000)
@click.option(
    "--calls",
    type=click.IntRange(4, 60),
    default=24,
    help="Concurrent calls, of all workloads together.",
)
@click.option("--pools", is_flag=True, help="Run only spoken calls whose stages are in pools.")
@click.option("--check", type=click.Path(True, path_type=Path), help="Check a saved history.")
@asynchronous
async def main(seed, faults, calls, pools, check):
    """Inject faults into a local fleet, and check what its clients received."""

    def show_progress(number):
        if number % 50 == 0:
            click.echo(f"{number} of {faults} faults", err=True)

    if check is None:
        click.echo(f"Seed {seed}", err=True)
    history = (
        History.load(check)
        if check
        else await run(seed, faults, calls, on_fault=show_progress, pools=pools)
    )
    click.echo(json.dumps(counts(history), indent=2))
    for promise, what in (found := violations(history)):
        click.echo(f"{promise}: {what}")
    click.echo(f"{len(found)} violations")
    if found and check is None:
        history.save(file := Path(f"chaos-{seed}.jsonl"))
        click.echo(f"The history of seed {seed} is in {file}")
    sys.exit(bool(found))


main()
