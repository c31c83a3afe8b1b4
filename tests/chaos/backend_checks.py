"""The checks of a call's backend: its commands, its events and its end."""

from itertools import pairwise

from tests.chaos.lost_writes import DETECTION_SECONDS

_LOST_RECORD = ("session_resume_expired", "session_replaced", "invalid_resume_token")


def _received(call):
    return [record["event"] for record in call.all("backend received")]


def _updates(events):
    found = (e["session"].get("instructions") for e in events if e["type"] == "session.updated")
    return [int(number) for number in found if number]


def _shared(events):
    """Return the events that the caller and the backend must both get, in the same order."""
    return [
        (event["type"], event.get("response_id") or event["session"]["instructions"])
        for event in events
        if event["type"] in ("response.created", "response.done") or _updates([event])
    ]


def _had_a_double_fault(call):
    """Return whether Redis lost writes while the worker or the backend's socket was lost too."""
    resumes = [
        r["at"] for r in call.all("backend received") if r["event"]["type"] == "session.resumed"
    ]
    return any("restored_at" not in loss for loss in call.losses) or any(
        fault["at"] <= at <= fault.get("until", at) + DETECTION_SECONDS
        for fault in call.faults
        if fault["fault"] == "lossy_failover"
        for at in resumes
    )


def commands_take_effect_once_in_order(call):
    applied = _updates(call.log)
    if any(later <= earlier for earlier, later in pairwise(applied)):
        yield "P13", f"a backend's commands took effect twice or out of order: {applied}"
    acks = [e["client_event_seq"] for e in _received(call) if e["type"] == "session.input_ack"]
    is_whole = applied == list(range(1, len(applied) + 1))
    # A command that arrives while the session closes is acknowledged with an error.
    refused = sum(event["type"] == "error" for event in _received(call))
    is_lost = call.ending == "client_close" and max(acks, default=0) > len(applied) + refused
    if (is_lost or not is_whole) and not _had_a_double_fault(call):
        yield "P13", f"a backend's commands up to {acks[-1:]} were acked, and {applied} applied"


def events_come_once_in_order(call):
    events = [event for event in _received(call) if "server_event_seq" in event]
    if any(a["server_event_seq"] >= b["server_event_seq"] for a, b in pairwise(events)):
        yield "P13", "a backend got an event twice or out of order"
    seen, told = _shared(events), _shared(call.log)
    # A backend begins at its join, where a running response is announced again.
    first = next((event for event in seen if event[0] == "session.updated"), None)
    if first in told and not _had_a_double_fault(call):
        seen, told = seen[seen.index(first) :], told[told.index(first) :]
        if seen[: len(told)] != told[: len(seen)]:
            yield "P13", f"the caller got {told}, and its backend got {seen}"


def backend_ends_only_with_its_call(call):
    for end in call.all("backend ended"):
        if end["reason"] in _LOST_RECORD or end["reason"] == "state_lost":
            is_allowed = call.follows_lossy_failover(end["at"])
        else:
            is_allowed = end["reason"] in (call.ending, "call_not_found")
            is_allowed |= call.follows_lossy_failover(end["at"])
        if not is_allowed:
            yield "P13", f"a backend ended with {end['reason']}, and its call with {call.ending}"


def violations(call):
    if call.all("backend received"):
        yield from commands_take_effect_once_in_order(call)
        yield from events_come_once_in_order(call)
        yield from backend_ends_only_with_its_call(call)


def counts(calls):
    types = [event["type"] for call in calls for event in _received(call)]
    return {
        "joins": types.count("session.created"),
        "resumes": types.count("session.resumed"),
        "commands": sum(len(_updates(call.log)) for call in calls),
        "checked in full": sum(bool(_received(c)) and not _had_a_double_fault(c) for c in calls),
    }
