"""The session runtime and the built-in adapters."""
