"""Holds an adapter to what the runtime expects of it, without Redis or a socket."""
