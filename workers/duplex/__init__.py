"""The duplex dialect: how its commands are read and its events are written."""
