"""A load generator that costs its machine little, so that it measures the stack and not itself."""
