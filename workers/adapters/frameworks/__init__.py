"""Adapters that run a bot written for another framework. The modules here are what they share."""
