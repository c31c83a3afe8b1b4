"""The admin port: probes and metrics on every process, and the console on a gateway."""
