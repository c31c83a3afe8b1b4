"""A session's decisions, without I/O.

Each call changes the state and renders its events in one step, so a commit taken between any two
calls is consistent.
"""
