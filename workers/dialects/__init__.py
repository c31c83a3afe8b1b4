"""The two dialects: how their commands are read and their events are written."""
