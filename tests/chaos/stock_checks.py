"""Checks the calls of the sidecar and of phones, which see no resume and so record less."""

import json
from collections import Counter
from itertools import pairwise

from tests.chaos.lost_writes import DETECTION_SECONDS
from tests.chaos.pool_caller import answer_to

_ENDS_AFTER_LOST_WRITES = {
    *("state_lost", "session_closed", "invalid_resume_token"),
    *("session_resume_expired", "session_resume_conflict"),
}
_CRASHES_TO_BLAME = 3


def _sidecar_violations(call, lost_writes):
    if call["numbers"] != list(range(1, len(call["numbers"]) + 1)):
        yield "P2", f"the events were numbered {call['numbers']}"
    count = call["sent"] if call["ending"] == "client_close" else len(call["heard"])
    if call["heard"] != list(range(count)):
        yield "P3", f"{call['sent']} frames were sent, and {call['heard']} came back"


def _phone_violations(call, lost_writes):
    heard = {number for stream in call["streams"] for number in stream["heard"]}
    for stream in call["streams"]:
        if any(later <= earlier for earlier, later in pairwise(stream["received"])):
            yield "P2", "one stream got a frame twice, or out of order"
        # If Redis has lost the call's record, the provider's next stream is a new session.
        last = max(heard, default=0)
        if not lost_writes and (skipped := {n for n in stream["received"] if n < last} - heard):
            yield "P3", f"frames {sorted(skipped)} were not played, and were not sent again"


def _pool_violations(call, lost_writes):
    for turn in (turn for turn in call["turns"] if "status" in turn):
        answer, status = answer_to(turn["tenths"]), turn["status"]
        if status == "completed":
            if (turn["text"], turn["audio"]) != (answer, "whole"):
                yield "P4", f"an answer differs from an undisturbed one: {turn}"
        elif status in ("pool_unavailable", "pool_interrupted") or (
            status == "cancelled" and lost_writes
        ):
            if not (answer.startswith(turn["text"]) and turn["audio"]):
                yield "P4", f"an answer that was cut short has wrong output: {turn}"
        else:
            yield "P10", f"an answer ended as {status}"


_CHECKS = {"sidecar": _sidecar_violations, "phone": _phone_violations, "pools": _pool_violations}


def _logged(history, event):
    lines = (logged["line"] for logged in history.all("logged") if f'"{event}"' in logged["line"])
    return Counter(json.loads(line)["session"] for line in lines)


def _finished(history):
    return [call for call in history.all("stock_call") if "ending" in call]


def violations(history):
    claims, losses = _logged(history, "session claimed"), history.all("lost")
    for call in _finished(history):
        lost_writes = any(
            loss["session"] == call["session"] and loss["since"] <= call["until"] for loss in losses
        )
        has_just_lost_writes = lost_writes and any(
            loss["session"] == call["session"] and call["until"] <= loss["at"] + DETECTION_SECONDS
            for loss in losses
        )
        found = list(_CHECKS[call["workload"]](call, lost_writes))
        is_blamed = claims[call["session"]] >= _CRASHES_TO_BLAME
        if not (
            call["ending"] == "client_close"
            or (call["ending"] in _ENDS_AFTER_LOST_WRITES and has_just_lost_writes)
            or (call["ending"] in ("crash_loop", "session_closed") and is_blamed)
        ):
            found.append(("P10", f"the call ended with {call['ending']}"))
        yield from ((promise, f"{call['name']}: {what}") for promise, what in found)


def counts(history):
    resumes, claims = _logged(history, "session resumed"), _logged(history, "session claimed")

    def of(workload):
        calls = [call for call in _finished(history) if call["workload"] == workload]
        return {
            "ends": dict(Counter(call["ending"] for call in calls)),
            "resumes": sum(resumes[call["session"]] for call in calls),
            "takeovers": sum(max(claims[call["session"]] - 1, 0) for call in calls),
        }

    counted = {workload: of(workload) for workload in _CHECKS}
    turns = [turn for call in _finished(history) for turn in call.get("turns", ())]
    calls = {call["session"] for call in history.all("stock_call")}
    counted["pools"] |= {
        "answers": dict(Counter(turn.get("status", "lost") for turn in turns)),
        "takeovers in pools": sum(n - 1 for id, n in claims.items() if id not in calls),
    }
    return counted if turns else {workload: of(workload) for workload in ("sidecar", "phone")}
