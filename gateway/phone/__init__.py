"""The media streams of phone providers."""
