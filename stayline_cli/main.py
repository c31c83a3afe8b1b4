"""The entry point: whatever a user can get wrong ends here as one line."""

import sys
from typing import NoReturn

import click

from stayline import StaylineError, __version__
from stayline_cli.commands.check_adapter import check_adapter
from stayline_cli.commands.demo import demo
from stayline_cli.commands.dev import dev
from stayline_cli.commands.fleet import gateways, workers
from stayline_cli.commands.gateway import gateway
from stayline_cli.commands.keys import keys
from stayline_cli.commands.sessions import sessions
from stayline_cli.commands.talk import talk
from stayline_cli.commands.worker import worker
from stayline_cli.terminal import complain

_INTERRUPTED = 130


@click.group(
    commands=[demo, dev, talk, gateway, worker, sessions, workers, gateways, keys, check_adapter],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """A Redis-backed session broker for full-duplex voice models.

    Each flag also reads STAYLINE_<FLAG> from the environment. Times are in seconds.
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
