"""`python -m bench`: what a frame, a call and a crowd cost, beside two baselines."""

import gc
import json
from pathlib import Path

import click

from bench import acks, answers, idle, long_calls, overload, peers
from bench.sampling import Plan
from stayline_cli.running import allow_many_sockets, asynchronous
from stayline_cli.terminal import ProgressLine, say, show_table

PARTS = {
    "peers": peers.measure,
    "acks": acks.measure,
    "answers": answers.measure,
    "idle": idle.measure,
    "overload": overload.measure,
    "long-calls": long_calls.measure,
}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", type=click.IntRange(1), default=3, help="Each has fresh processes.")
@click.option("--seconds", type=click.FloatRange(1), default=4, help="Of each sample.")
@click.option("--held", type=click.IntRange(1), default=100, help="Unless `peers` finds it.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="build/bench")
@asynchronous
async def main(parts: tuple[str, ...], rounds: int, seconds: float, held: int, out: Path) -> None:
    """Run the parts named, or all. A figure is a median, with the least and most in brackets."""
    allow_many_sockets()
    out.mkdir(parents=True, exist_ok=True)
    # Or this process's own collections would count as the stack's delay.
    gc.disable()
    progress = ProgressLine()
    plan = Plan(rounds, seconds, held, out, progress)
    for name in parts or PARTS:
        with progress:
            tables = await PARTS[name](plan)
        (out / f"{name}.json").write_text(json.dumps(tables, indent=2) + "\n")
        for title, rows in tables.items():
            say()
            say(title)
            show_table(list(rows[0]), rows)


if __name__ == "__main__":
    main()
