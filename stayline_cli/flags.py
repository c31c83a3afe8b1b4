"""Flags and flag types that several commands share."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import click
from yarl import URL

from broker.schema.keys import MODEL_NAME

_F = TypeVar("_F", bound=Callable[..., Any])

PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(min=1)

_MAX_SECONDS = 365 * 24 * 3600


class Flag(click.Option):
    """An option that also reads STAYLINE_<FLAG>."""

    def __init__(self, declarations: Sequence[str], **settings: Any) -> None:
        name = max((d for d in declarations if d.startswith("--")), key=len)
        variable = f"STAYLINE_{name[2:].upper().replace('-', '_')}"
        super().__init__(declarations, envvar=variable, **settings)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Ignore STAYLINE_PORT=tcp://..., which Kubernetes sets for a service named stayline.
        return None if value is None or value.startswith("tcp://") else value

    def get_error_hint(self, ctx: click.Context | None) -> str:
        source = ctx.get_parameter_source(self.name) if ctx and self.name else None
        if source is click.core.ParameterSource.ENVIRONMENT:
            return str(self.envvar)
        return super().get_error_hint(ctx)


def flag(*declarations: str, **settings: Any) -> Callable[[_F], _F]:
    return click.option(*declarations, cls=Flag, **settings)


def together(*decorators: Callable[[_F], _F]) -> Callable[[_F], _F]:
    def apply(command: _F) -> _F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


class Seconds(click.ParamType[float | None]):
    name = "seconds"

    def __init__(self, *, least: float = 0.001, or_never: bool = False) -> None:
        self._least = least
        self._or_never = or_never

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float | None:
        if self._or_never and value == "never":
            return None
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        if not self._least <= seconds <= _MAX_SECONDS:
            wanted = f"a number of seconds between {self._least:g} and one year"
            self.fail(f"{value!r} is not {wanted}{', or never' * self._or_never}.", param, ctx)
        return seconds


class Percent(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(0, 100)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        value = str(value).removesuffix("%")
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return float(number)


class HttpUrl(click.ParamType[str]):
    name = "url"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        with suppress(ValueError):
            if (url := URL(value.strip())).scheme in ("http", "https") and url.host:
                return str(value.strip())
        # The message leaves the value out, because a URL may hold a credential.
        self.fail("Give a URL that starts with http:// or https://.", param, ctx)


class ModelName(click.ParamType[str]):
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(MODEL_NAME, value):
            self.fail(f"{value!r} must be 1 to 128 letters, digits or _ . / : @ + -", param, ctx)
        return str(value)


def _as_options(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not key=value.")
        if key in options:
            raise click.BadParameter(f"{key!r} is given twice.")
        options[key] = value
    return options


def adapter_options(command: _F) -> _F:
    return flag(
        "-o",
        "--option",
        "options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_as_options,
        help="An option to pass to the adapter. Can be repeated.",
    )(command)


def prefix_flag(command: _F) -> _F:
    return flag("--prefix", default="stayline", help="The prefix of every Redis key.")(command)


def redis_flags(command: _F) -> _F:
    forms = "redis://, redis+sentinel://, redis+cluster:// (rediss for TLS) or unix://."
    url = flag("--redis", required=True, metavar="URL", help=forms)
    return url(prefix_flag(command))


def own_redis_flag(command: _F) -> _F:
    return flag("--redis", metavar="URL", help="Use this Redis instead of starting one.")(command)


def gateway_flags(command: _F) -> _F:
    url = flag(
        "--url",
        "urls",
        multiple=True,
        default=["ws://127.0.0.1:8080"],
        help="A gateway's URL. Can be repeated.",
    )
    key = flag("--api-key", help="Prefer STAYLINE_API_KEY, which `ps` does not show.")
    return url(key(command))


def record_flags(command: _F) -> _F:
    return together(
        flag(
            "--webhook-url",
            type=HttpUrl(),
            help="Post each session's start and end here, signed with STAYLINE_WEBHOOK_SECRET.",
        ),
        flag(
            "--transcript-ttl",
            type=Seconds(least=1),
            show_default="86400 with --webhook-url, else no transcript",
            help="Keep each session's transcript for this long after it ends.",
        ),
    )(command)


def json_flag(command: _F) -> _F:
    return flag("--json", "as_json", is_flag=True, help="Print JSON.")(command)
