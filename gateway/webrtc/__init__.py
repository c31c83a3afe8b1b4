"""Calls over WebRTC. Only these modules import the extra `webrtc`."""
