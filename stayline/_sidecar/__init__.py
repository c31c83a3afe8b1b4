"""A local proxy that resumes calls for clients that cannot."""

from stayline._sidecar.server import Sidecar, sidecar

__all__ = ["Sidecar", "sidecar"]
