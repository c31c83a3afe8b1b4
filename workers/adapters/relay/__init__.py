"""A Realtime WebSocket server behind the broker."""

from workers.adapters.relay.adapter import Relay

__all__ = ["Relay"]
