"""vLLM-Omni's own client, unmodified."""
