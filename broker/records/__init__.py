"""What remains of a call: its transcript, and the webhooks that report its start and end."""
