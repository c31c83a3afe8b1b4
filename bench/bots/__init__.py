"""Measures the example Pipecat bot and LiveKit agent: calls per worker, and silence in a move."""
