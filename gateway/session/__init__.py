"""What a gateway does for a session, whether its caller uses WebSocket, WebRTC or a phone."""
