"""Checks a history against the promises in docs/concepts/guarantees.md.

Each check yields its violations, as pairs of a promise and a description.
"""

import json
import math
from collections import Counter, defaultdict
from itertools import groupby, pairwise

from tests.chaos import backend_checks, conversation_checks, stock_checks
from tests.chaos.caller import STALE_AUDIO
from tests.chaos.conversation_caller import is_collision
from tests.chaos.lost_writes import DETECTION_SECONDS
from tests.chaos.witness import REPORT
from tests.support.wire import DELTA

# For this long after a fault ends, its process may still learn that it was declared dead.
_AFTEREFFECT_SECONDS = 3
_REWRITE_WINDOW = 5
_CRASHES = {"kill", "freeze", "long_partition", "partition", "cut_connections"}
_DISRUPTIONS = _CRASHES | {"restart", "rolling_restart"}
# The documented limits, plus the turn or frame that crosses them.
_MAX_BACKLOG = {"commands": 17 * 2**20, "events": 10 * 2**20}
# The endings that lost writes can cause, and the kinds of loss that can cause each.
_LOSSES_BY_ENDING = {
    "state_lost": {"open", "claim", "resume", "events", "input", "follow"},
    "session_resume_expired": {"open", "claim", "resume"},
    "invalid_resume_token": {"open", "claim", "resume"},
}


class Call:
    """One call's records, together with its session's claims, lost writes and model reports."""

    def __init__(self, records, faults, claims, losses, reports):
        self.records, self.faults, self.model = records, faults, records[0]["model"]
        self.sent = [record["event"] for record in self.all("sent")]
        self.received = [
            record | {"event": json.loads(record["frame"])}
            for record in records
            if record["kind"] == "received"
        ]
        self.greetings = [got for got in self.received if "resume_token" in got["event"]]
        events = [got["event"] for got in self.received]
        firsts = {event.get("server_event_seq"): event for event in reversed(events)}
        self.log = [firsts[number] for number in sorted(firsts.keys() - {None})]
        self.ending = _ending(events[-1]) if events else None
        session = self.greetings[0]["event"]["session"]["id"] if self.greetings else None
        self.claims, self.losses, self.reports = claims[session], losses[session], reports[session]

    def all(self, kind):
        return [record for record in self.records if record["kind"] == kind]

    def disruptions(self, processes, since, until):
        """Return the faults in this period that could cost one of the processes its sessions."""
        return [
            fault
            for fault in self.faults
            if fault["fault"] in _DISRUPTIONS
            and not processes.isdisjoint(fault["targets"])
            and fault["at"] <= until
            and since <= self._aftereffect_end(fault.get("until", until))
        ]

    def _aftereffect_end(self, repaired_at):
        """Return when a fault stops having effects. Time with Redis frozen does not count."""
        end = repaired_at + _AFTEREFFECT_SECONDS
        for fault in self.faults:
            if fault["fault"] == "freeze_redis" and fault["at"] < end:
                end += max(fault.get("until", end) - max(fault["at"], repaired_at), 0)
        return end

    def follows_lossy_failover(self, at):
        return any(
            fault["at"] <= at <= fault.get("until", at) + DETECTION_SECONDS
            for fault in self.faults
            if fault["fault"] == "lossy_failover"
        )

    def lost_for_good(self, kinds, at):
        """Return whether a documented cause explains a loss of one of these kinds, seen `at`."""
        return any(
            loss["what"] in kinds
            and loss["since"] <= at <= loss["at"] + DETECTION_SECONDS
            and loss.get("restored_at", math.inf) > at
            and self._has_documented_cause(loss, at)
            for loss in self.losses
        )

    def _has_documented_cause(self, loss, seen_at):
        """Apply the table in the section "When Redis forgets" to one loss."""
        if loss["what"] in ("open", "claim", "resume"):
            return True
        # Replication stopped at `since`, and the new primary took over at `at`.
        if loss["at"] - loss["since"] > _REWRITE_WINDOW:
            return True
        writer_is_gone = loss["released"] or bool(
            self.disruptions({loss["writer"]}, loss["since"], seen_at)
        )
        # The end of a session takes its lease from both writers.
        if self.all("operator's end was stored"):
            ends = (end["at"] for end in self.all("ended by operator"))
            writer_is_gone |= any(loss["since"] <= at <= seen_at for at in ends)
        reconnected = self._was_reconnecting(loss["since"], seen_at)
        if loss["what"] == "events":
            # Events that were sent on a socket just before it broke are not in the history.
            client_had_them = self.log and self.log[-1]["server_event_seq"] > loss["kept"]
            return writer_is_gone and (client_had_them or reconnected)
        return writer_is_gone or reconnected

    def _was_reconnecting(self, since, until):
        """Return whether the client was between two sockets at some time in this period."""
        for record in self.records:
            if record["kind"] in ("abandoned", "closed") and record["at"] < until:
                later = (got["at"] for got in self.greetings if got["socket"] > record["socket"])
                if next(later, math.inf) >= since:
                    return True
        return False

    def only_replayed_since(self, greeting):
        """Return whether the session had ended by this greeting, as far as its client can tell.

        A resume of an ended session attaches nothing, so every such socket has the last generation.
        """
        later = [got["event"] for got in self.received if got["socket"] >= greeting["socket"]]
        generations = {event.get("attachment_generation") for event in later} - {None}
        stored = {event.get("last_received_client_event_seq") for event in later} - {None}
        acked = [e["client_event_seq"] for e in later if e["type"] == "session.input_ack"]
        took_no_input = len(stored) == 1 and max(acked, default=0) <= min(stored)
        return greeting is not self.greetings[0] and len(generations) == 1 and took_no_input

    def sockets(self):
        """Yield the records and the received events of each socket that connected."""
        with_socket = [record for record in self.records if "socket" in record]
        for socket, records in groupby(with_socket, key=lambda record: record["socket"]):
            if (records := list(records))[0]["kind"] == "connected":
                yield records, [got["event"] for got in self.received if got["socket"] == socket]


def _ending(event):
    if event["type"] == "error":
        return event["error"]["code"]
    return event.get("reason") if event["type"].startswith("session.") else None


def one_socket_and_one_worker(call):
    if any(event.get("delta") == STALE_AUDIO for event in call.log):
        yield "P1", "input on a replaced socket took effect"
    for earlier, later in pairwise(call.greetings):
        old, new = (got["event"]["attachment_generation"] for got in (earlier, later))
        if new == old and call.only_replayed_since(earlier):
            continue
        if new <= old and not call.lost_for_good({"resume"}, later["at"]):
            yield "P1", "two sockets had one generation"


def events_come_once_in_order(call):
    for (connected, *_), events in call.sockets():
        numbers = [event["server_event_seq"] for event in events if "server_event_seq" in event]
        if numbers != list(range(connected["cursor"] + 1, connected["cursor"] + 1 + len(numbers))):
            yield "P2", f"after {connected['cursor']}, socket {connected['socket']} got {numbers}"
    frames = {}
    for got in call.received:
        number = got["event"].get("server_event_seq")
        if number and frames.setdefault(number, got["frame"]) != got["frame"]:
            yield "P2", f"event {number} was {frames[number]} and then {got['frame']}"


def audio_is_echoed_once_in_order(call):
    sent = [event["audio"] for event in call.sent if "audio" in event]
    echoed = [event["delta"] for event in call.log if event["type"] == DELTA]
    echoed = [audio for audio in echoed if audio != STALE_AUDIO]
    if len(set(echoed)) < len(echoed):
        yield "P8", "a frame took effect twice"
    if echoed != (sent if call.ending == "client_close" else sent[: len(echoed)]):
        yield "P3", f"{len(sent)} frames were sent, and the {len(echoed)} that came back differ"
    for event in call.log:
        is_cut = event["type"] == "response.done" and event["response"]["status"] != "completed"
        if is_cut and call.ending == "client_close":
            yield "P4", f"{event['response']['id']} ended as {event['response']['status']}"


def acknowledged_input_is_kept(call):
    acked = 0
    for got in call.received:
        stored = got["event"].get("last_received_client_event_seq", acked)
        if stored < acked and not call.lost_for_good({"input", "resume"}, got["at"]):
            yield "P3", f"input {acked} was acknowledged, and then Redis had only {stored}"
        if got["event"]["type"] == "session.input_ack":
            acked = got["event"]["client_event_seq"]


def socket_closes_only_after_a_gateway_fault(call):
    for records, events in call.sockets():
        connected, last = records[0], records[-1]
        is_attached = events and "resume_token" in events[0] and not _ending(events[-1])
        has_cause = call.disruptions({connected["gateway"]}, last["at"], last["at"])
        if is_attached and last["kind"] == "closed" and not has_cause:
            yield "P4", f"{connected['gateway']} closed socket {last['socket']} with no fault"


def responses_and_sessions_end_once(call):
    running, seen = None, set()
    for event in call.log:
        if event["type"] == "response.created":
            if running or event["response"]["id"] in seen:
                yield "P5", f"{event['response']['id']} began twice, or during another response"
            seen.add(running := event["response"]["id"])
        elif event["type"] == "response.done":
            if event["response"]["id"] != running:
                yield "P5", f"{event['response']['id']} ended while it was not running"
            running = None
        elif event.get("response_id", running) != running:
            yield "P5", f"{event['type']} came outside its response"
        elif running and is_collision(event):
            continue
        elif _ending(event) and (running or event is not call.log[-1]):
            yield "P5", f"event {event['server_event_seq']} is an unexpected error or end"


def no_resume_counts_twice(call):
    for greeting in call.greetings:
        if greeting["event"]["attachment_generation"] > greeting["socket"]:
            yield "P8", "there were more generations than sockets"


def call_ends_for_an_allowed_reason(call):
    if not call.greetings:
        for got in call.received:
            is_retryable = got["event"]["error"].get("retryable")
            if not (is_retryable or call.follows_lossy_failover(got["at"])):
                yield "progress", f"an open was refused as not retryable: {got['frame']}"
        return
    began, ended = call.greetings[0]["at"], call.received[-1]["at"]
    if call.ending in _LOSSES_BY_ENDING:
        is_allowed = call.lost_for_good(_LOSSES_BY_ENDING[call.ending], ended)
    elif call.ending == "crash_loop":
        # A session that loses three workers in quick succession is blamed for their crashes.
        faults = call.disruptions({claim["process"] for claim in call.claims}, began, ended)
        is_allowed = sum(fault["fault"] in _CRASHES for fault in faults) >= 3
    elif call.ending == "operator_close":
        is_allowed = bool(call.all("ended by operator"))
    else:
        is_allowed = call.ending == "client_close"
    if not is_allowed:
        yield "progress" if call.ending is None else "P4", f"the call ended with {call.ending}"


_CALL_CHECKS = (
    one_socket_and_one_worker,
    events_come_once_in_order,
    acknowledged_input_is_kept,
    socket_closes_only_after_a_gateway_fault,
    responses_and_sessions_end_once,
    no_resume_counts_twice,
    call_ends_for_an_allowed_reason,
    backend_checks.violations,
)
_CHECKS_BY_MODEL = {
    "echo": (*_CALL_CHECKS, audio_is_echoed_once_in_order),
    "script": (*_CALL_CHECKS, conversation_checks.violations),
}


def _fleet_violations(history):
    for sample in history.all("backlog"):
        if sample["bytes"] > _MAX_BACKLOG[sample["log"]]:
            yield "P6", f"a flood left {sample['bytes']} bytes of {sample['log']}"
    for leak in history.all("leaked"):
        yield "P7", f"leaked after the last call: {leak['what']}"
    for stuck in history.all("stuck"):
        yield "progress", stuck["what"]
    for exit in history.all("exited"):
        if exit["status"] != 0:
            yield "progress", f"{exit['process']} exited with {exit['status']}"
    for logged in history.all("logged"):
        if "Traceback" in logged["line"]:
            yield "progress", f"{logged['process']} raised: {logged['line'][-300:]}"


def calls_in(history):
    faults = history.all("fault")
    claims, losses, reports = defaultdict(list), defaultdict(list), defaultdict(list)
    for logged in history.all("logged"):
        if '"session claimed"' in logged["line"]:
            claims[json.loads(logged["line"])["session"]].append(logged)
        elif f'"{REPORT}"' in logged["line"]:
            report = json.loads(logged["line"])
            reports[report["session"]].append(report)
    for loss in history.all("lost"):
        losses[loss["session"]].append(loss)
    calls = history.by_call()
    return {name: Call(records, faults, claims, losses, reports) for name, records in calls.items()}


def violations(history):
    """Return every violation in a history."""
    found = [*_fleet_violations(history), *stock_checks.violations(history)]
    for name, call in calls_in(history).items():
        for check in _CHECKS_BY_MODEL[call.model]:
            found += [(promise, f"{name}: {what}") for promise, what in check(call)]
    return found


def counts(history):
    """Return what a run exercised, for each model."""
    calls, faults = calls_in(history).values(), history.all("fault")
    echoes, conversations = ([c for c in calls if c.model == model] for model in ("echo", "script"))
    return {
        "faults": dict(Counter(fault["fault"] for fault in faults).most_common()),
        "tracks": dict(Counter(fault["track"] for fault in faults).most_common()),
        "echo": _call_counts(echoes),
        "script": _call_counts(conversations) | conversation_checks.counts(conversations),
        "backends": backend_checks.counts(calls),
        **stock_checks.counts(history),
        "rewrites": sum('"rewriting"' in logged["line"] for logged in history.all("logged")),
    }


def _call_counts(calls):
    return {
        "ends": dict(Counter(c.ending if c.greetings else "never opened" for c in calls)),
        "events": sum(len(call.log) for call in calls),
        "resumes": sum(len(call.greetings[1:]) for call in calls),
        "takeovers": sum(len(call.claims[1:]) for call in calls),
    }
