"""The options of the `voice` adapter. docs/guides/voice.md describes each one."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from stayline import StaylineError

Precision = Literal["auto", "float32", "bfloat16", "float16"]
StageName = Literal["stt", "chat", "tts"]

_Positive = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(gt=0)]
_PoolName = Annotated[str, Meta(pattern=r"^[\w./:@+-]{1,128}\Z")]

DEFAULT_VOICE = "en_US-ljspeech-medium"
# The best models that a CPU can still run for one call.
CPU_DEFAULTS = {"stt": "openai/whisper-base", "chat": "HuggingFaceTB/SmolLM2-360M-Instruct"}
# These need about 10 GB together. The chat model writes no reasoning before its answer.
GPU_DEFAULTS = {"stt": "openai/whisper-large-v3-turbo", "chat": "Qwen/Qwen3-4B-Instruct-2507"}


class ServerOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: str
    model: str
    key_env: str | None = None
    voice: str | None = None
    extra: dict[str, Any] = {}


class Options(Struct, frozen=True, kw_only=True):
    stt: str | None = None
    chat: str | None = None
    tts: str | None = None
    language: str | None = None
    device: str | None = None
    max_tokens: _Positive = 200
    failure_sentence: str | None = None

    dtype: Precision = "auto"
    context_tokens: _Positive = 4096
    kv_budget_mb: _Positive | None = None
    cuda_graphs: bool = False
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.15
    stt_batch: _Positive = 8
    tts_replicas: _Positive = 1

    stt_url: str | None = None
    chat_url: str | None = None
    tts_url: str | None = None
    stt_key_env: str | None = None
    chat_key_env: str | None = None
    tts_key_env: str | None = None
    stt_extra: dict[str, Any] = {}
    chat_extra: dict[str, Any] = {}
    tts_extra: dict[str, Any] = {}
    stt_fallbacks: tuple[ServerOptions, ...] = ()
    chat_fallbacks: tuple[ServerOptions, ...] = ()
    tts_fallbacks: tuple[ServerOptions, ...] = ()
    tts_voice: str | None = None
    first_output_timeout: _Seconds | None = None
    timeout: _Seconds | None = None
    retries: Annotated[int, Meta(ge=0, le=10)] = 2

    stt_pool: _PoolName | None = None
    chat_pool: _PoolName | None = None
    tts_pool: _PoolName | None = None
    pool_timeout: Annotated[float, Meta(gt=0, le=3600)] = 5


# The stages that each option without a stage's prefix is for.
_SHARED_OPTIONS = {
    **dict.fromkeys(("device", "dtype"), frozenset({"stt", "chat"})),
    **dict.fromkeys(("timeout", "first_output_timeout"), frozenset(get_args(StageName))),
    **dict.fromkeys(
        ("context_tokens", "kv_budget_mb", "repetition_penalty", "cuda_graphs"), frozenset({"chat"})
    ),
}
_JSON_OPTIONS = {
    f"{stage}_{kind}": stage for stage in get_args(StageName) for kind in ("extra", "fallbacks")
}


def stages_of(option: str) -> frozenset[str]:
    """Return the stages that read an option. There are none if `voice` itself reads it."""
    stage, _, rest = option.partition("_")
    is_own = stage in get_args(StageName) and rest != "pool"
    return frozenset({stage}) if is_own else _SHARED_OPTIONS.get(option, frozenset())


def parse_options(given: Mapping[str, Any]) -> Options:
    for key in given.keys() - Options.__struct_fields__:
        raise _invalid(
            f"Voice has no option {key!r}. It has: {', '.join(Options.__struct_fields__)}"
        )
    for key in given:
        pools = sorted(f"{stage}_pool" for stage in stages_of(key))
        if pools and all(pool in given for pool in pools):
            raise _invalid(f"Option {key} cannot go with {pools[0]}: set it on the pool")
    values = dict(given)
    for key in given.keys() & _JSON_OPTIONS:
        if given.get(url := f"{_JSON_OPTIONS[key]}_url") is None:
            raise _invalid(f"Option {key} needs {url}, because it is for a stage over HTTP")
        # These errors do not quote the value, which may contain a credential.
        try:
            value = msgspec.json.decode(given[key]) if isinstance(given[key], str) else given[key]
            values[key] = msgspec.convert(value, Options.__annotations__[key])
        except msgspec.DecodeError as error:
            raise _invalid(f"Option {key} is invalid: {error}") from None
    try:
        return msgspec.convert(values, Options, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).rstrip("`").rpartition(" - at `$.")
        if key == "dtype":
            problem = f"use one of {', '.join(get_args(Precision))}"
        raise _invalid(f"Option {key} cannot be {given[key]!r}: {problem}") from None


def _invalid(message: str) -> StaylineError:
    return StaylineError("invalid_adapter", message)
