"""Benchmarks the chat step on a GPU or a CPU. docs/concepts/chat-step.md has the method."""
