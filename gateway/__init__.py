"""The edge: WebSockets in, the broker out. It holds nothing that a resume needs."""
