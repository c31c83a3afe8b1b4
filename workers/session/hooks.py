"""Detects which optional hooks an adapter implements."""

import inspect
from functools import cache

from stayline import Adapter

# An adapter may have unrelated methods with these names, which must not be called as hooks.
COMMON_NAMES = ("check_health", "export_cache", "import_cache")


def overrides(adapter: Adapter, method: str) -> bool:
    own = getattr(type(adapter), method)
    return own is not getattr(Adapter, method) and not only_shares_name(type(adapter), method)


def version_of(adapter: Adapter) -> str | None:
    # An adapter may have an unrelated attribute with this name.
    if isinstance(version := adapter.version, str | int | float):
        return str(version)[:64].encode(errors="replace").decode() or None
    return None


@cache
def only_shares_name(cls: type[Adapter], method: str) -> bool:
    """Return whether the method has a hook's name, but cannot be called as that hook."""
    if method not in COMMON_NAMES:
        return False
    own, hook = getattr(cls, method), getattr(Adapter, method)
    try:
        inspect.signature(own).bind(*inspect.signature(hook).parameters)
    except TypeError:
        return True
    matches = (
        inspect.isasyncgenfunction if method == "export_cache" else inspect.iscoroutinefunction
    )
    return not matches(own)
