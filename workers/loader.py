"""Finds an adapter by name, module or file, and builds it from `-o key=value` options."""

import importlib
import inspect
import sys
import typing
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import structlog

from stayline import Adapter, Agent, Capabilities, LoadContext, PoolAdapter, StaylineError
from workers.session import hooks
from workers.user_code import describe, import_file

_log = structlog.get_logger()

BUILT_IN = {
    "echo": "workers.adapters.echo:Echo",
    "parrot": "workers.adapters.parrot:Parrot",
    "voice": "workers.adapters.voice:Voice",
    "stt": "workers.adapters.voice.stage_pools:SttPool",
    "chat": "workers.adapters.voice.stage_pools:ChatPool",
    "tts": "workers.adapters.voice.stage_pools:TtsPool",
    "relay": "workers.adapters.relay:Relay",
    "pipecat": "workers.adapters.frameworks.pipecat:Pipecat",
    "livekit": "workers.adapters.frameworks.livekit:LiveKit",
    "script": "workers.adapters.script:Script",
}
CHOICES = f"{', '.join(BUILT_IN)}, package.module:Class or file.py:Class"

_BASES = (Adapter, Agent, PoolAdapter)
_OWN_PACKAGES = ("stayline", "stayline_cli", "broker", "gateway", "workers")


def _error(message: str) -> StaylineError:
    return StaylineError("invalid_adapter", message)


def default_model(spec: str) -> str:
    return spec if spec in BUILT_IN else spec.rpartition(":")[2].lower()


def build(spec: str, options: Mapping[str, str]) -> Adapter:
    cls = _find(spec)
    try:
        adapter = (
            _with_voice(cls, options) if issubclass(cls, Agent) else cls(**_arguments(cls, options))
        )
    except StaylineError:
        raise
    except Exception as error:
        raise _error(f"Cannot build {cls.__name__}: {describe(error)}") from None
    if not isinstance(adapter.capabilities, Capabilities):
        raise _error(f"{cls.__name__}.capabilities must be a stayline.Capabilities")
    return adapter


def _with_voice(cls: type[Agent], options: Mapping[str, str]) -> Adapter:
    from workers.adapters.agent import AgentVoice

    names = inspect.signature(cls).parameters
    own = {key: value for key, value in options.items() if key in names}
    others = {key: value for key, value in options.items() if key not in names}
    return AgentVoice(cls(**_arguments(cls, own)), **others)


async def load(adapter: Adapter, context: LoadContext) -> None:
    try:
        await adapter.load(context)
    except StaylineError:
        raise
    except Exception as error:
        raise _error(f"Cannot load {type(adapter).__name__}: {describe(error)}") from None


def _find(spec: str) -> type[Adapter] | type[Agent]:
    source, _, name = BUILT_IN.get(spec, spec).rpartition(":")
    if not source or not name:
        raise _error(f"Unknown adapter {spec!r}: use {CHOICES}")
    try:
        if source.endswith(".py"):
            module = import_file(Path(source))
        else:
            module = importlib.import_module(source) if spec in BUILT_IN else _from_module(source)
    except StaylineError:
        raise
    except Exception as error:
        raise _error(f"Cannot import {source}: {describe(error)}") from None
    cls = getattr(module, name, None)
    if not _is_adapter(cls):
        found = [n for n, v in vars(module).items() if _is_adapter(v) and v not in _BASES]
        raise _error(
            f"{source} has no subclass of stayline.Adapter named {name!r}. "
            f"It has: {', '.join(found) or 'none'}"
        )
    if issubclass(cls, Adapter):
        _check_methods(cls)
    return cls


def _is_adapter(cls: object) -> typing.TypeGuard[type[Adapter] | type[Agent]]:
    return isinstance(cls, type) and issubclass(cls, Adapter | Agent)


def _check_methods(cls: type[Adapter]) -> None:
    if missing := sorted(cls.__abstractmethods__ - {"respond"}):
        raise _error(f"{cls.__name__} needs a method `{missing[0]}`")
    if inspect.isabstract(cls) or inspect.iscoroutinefunction(cls.respond):
        raise _error(f"{cls.__name__} needs `async def respond`, which must `yield` its chunks")
    if inspect.isgeneratorfunction(cls.respond):
        raise _error(f"{cls.__name__}.respond must be `async def`")
    if issubclass(cls, PoolAdapter) and inspect.iscoroutinefunction(cls.handle):
        raise _error(f"{cls.__name__}.handle must `yield` its outputs")
    for name in hooks.COMMON_NAMES:
        if hooks.only_shares_name(cls, name):
            wanted = f"async def {name}{inspect.signature(getattr(Adapter, name))}"
            _log.warning(
                "method is ignored because its signature differs from the hook's", hook=wanted
            )
    for name, _ in inspect.getmembers(Adapter, inspect.iscoroutinefunction):
        if name not in hooks.COMMON_NAMES and not inspect.iscoroutinefunction(getattr(cls, name)):
            raise _error(f"{cls.__name__}.{name} must be `async def`, without `yield`")


def _from_module(name: str) -> ModuleType:
    top, cwd = name.partition(".")[0], str(Path.cwd())
    if top in _OWN_PACKAGES and f"{name}:" not in " ".join(BUILT_IN.values()):
        raise _error(
            f"The module name {top!r} collides with one of Stayline's own packages. "
            "Rename yours, or load it as a file: path/to/file.py:Class"
        )
    # Append, so that the user's files cannot shadow modules that the worker imports.
    if cwd not in sys.path:
        sys.path.append(cwd)
    local, module = PathFinder.find_spec(top, [cwd]), importlib.import_module(top)
    if local and local.origin and local.origin != getattr(module, "__file__", None):
        raise _error(
            f"The module name {top!r} collides with an installed module. "
            "Rename yours, or load it as a file: path/to/file.py:Class"
        )
    return importlib.import_module(name)


def _arguments(cls: type[object], options: Mapping[str, str]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key in options:
        if key not in named and not takes_any:
            known = f"Its options: {', '.join(named)}" if named else "It takes no options"
            raise _error(f"{cls.__name__} has no option {key!r}. {known}")
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in options:
            raise _error(f"{cls.__name__} needs -o {key}=VALUE")
    try:
        hints = typing.get_type_hints(cls.__init__)
    except NameError:
        hints = {}
    return {key: _parse(key, text, hints.get(key), named.get(key)) for key, text in options.items()}


def _parse(key: str, text: str, hint: Any, parameter: inspect.Parameter | None) -> Any:
    if hint is None:
        default = parameter.default if parameter else None
        hint = type(default) if isinstance(default, bool | int | float) else str
    if hint in (str, str | None):
        return text
    try:
        if text[:1] in ("[", "{"):
            return msgspec.json.decode(text, type=hint)
        return msgspec.convert(text, hint, strict=False, dec_hook=lambda cls, text: cls(text))
    except (msgspec.DecodeError, TypeError) as error:
        wanted = getattr(hint, "__name__", hint)
        raise _error(f"Option {key} must be {wanted}, not {text!r}: {error}") from None
