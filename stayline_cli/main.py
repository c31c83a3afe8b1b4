"""The entry point. It reports every user error as one line, without a traceback."""

import gc
import sys
from importlib import import_module
from typing import NoReturn

import click

from stayline import StaylineError, __version__
from stayline_cli.terminal import complain

_INTERRUPTED = 130
_MODULES = {
    "demo": "demo",
    "dev": "dev",
    "talk": "talk",
    "gateway": "gateway",
    "worker": "worker",
    "sidecar": "sidecar",
    "sessions": "sessions",
    "workers": "fleet",
    "gateways": "fleet",
    "layout": "layout",
    "keys": "keys",
    "doctor": "doctor",
    "bench": "bench",
    "check-adapter": "check_adapter",
}


class _Commands(click.Group):
    """Imports a command only when it runs, so a gateway does not load a worker's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        # Imports leave little garbage, and looking for it takes a fifth of a command's start.
        gc.disable()
        try:
            module = import_module(f"stayline_cli.commands.{_MODULES[cmd_name]}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """A Redis-backed session broker for full-duplex voice models.

    Most flags can also be set with the environment variable STAYLINE_<FLAG>. Times are in seconds.
    """


def main() -> NoReturn:
    try:
        sys.exit(cli.main(prog_name="stayline", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        complain(error.format_message())
        sys.exit(error.exit_code)
    except StaylineError as error:
        complain(str(error))
        sys.exit(1)
    except click.Abort:
        sys.exit(_INTERRUPTED)
