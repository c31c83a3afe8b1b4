"""Backends, which join a live session beside its caller: the side of a gateway, and of a worker."""
