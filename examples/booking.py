"""A voice agent that books tables. docs/guides/agent.md explains it.

stayline dev --adapter booking.py:Booking -o database=bookings.db -o chat_url=URL -o chat=MODEL
"""

import sqlite3
from contextlib import closing

from stayline import Agent, StaylineError, ToolCall, tool


class Booking(Agent):
    version = "1"
    greeting = "Hello, this is the restaurant. How can I help?"
    instructions = (
        "You take table bookings for a restaurant by phone. Ask for the name, the time and the "
        "number of people, and then book. Be brief. When the caller is done, end the call."
    )

    def __init__(self, database: str = "bookings.db") -> None:
        self.database = database
        self.execute("CREATE TABLE IF NOT EXISTS bookings (id PRIMARY KEY, name, time, people)")

    def execute(self, statement: str, *values: object) -> None:
        with closing(sqlite3.connect(self.database)) as connection, connection:
            connection.execute(statement, values)

    @tool
    def book(self, call: ToolCall, name: str, time: str, people: int) -> str:
        """Book a table."""
        if people > 8:
            raise StaylineError("too_many", "The largest table seats eight")
        # If the worker dies here, the next worker runs the tool again with the same call.id.
        self.execute(
            "INSERT OR IGNORE INTO bookings VALUES (?, ?, ?, ?)", call.id, name, time, people
        )
        return "Booked"

    @tool
    def end_call(self, call: ToolCall) -> None:
        """Say goodbye and hang up."""
        call.hang_up("Thank you for calling. Goodbye!")
