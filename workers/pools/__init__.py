"""How a call uses a pool. The call's worker opens a session on the pool, as a gateway would."""
