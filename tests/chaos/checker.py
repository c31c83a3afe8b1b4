"""Holds a history against the promises of docs/guarantees.md. Each check yields its violations."""

import json
from collections import Counter, defaultdict
from itertools import groupby, pairwise

from tests.chaos.caller import POISON
from tests.support.wire import DELTA

# A loss shows at the latest when its writer counts as dead and its client has found a gateway.
FORGETTING_SECONDS = 20
# So long after a fault, its process may still find that it was taken for dead.
_AFTERMATH_SECONDS = 3
_CRASHES = {"kill", "freeze", "oust", "partition", "cut"}
_BLOWS = _CRASHES | {"restart", "roll"}
# The stated limits, and the turn or frame that crosses them.
_MOST_BACKLOG = {"commands": 17 * 2**20, "events": 10 * 2**20}


class Call:
    def __init__(self, records, faults, claims):
        self.records, self.faults = records, faults
        self.said = [record["event"] for record in records if record["kind"] == "said"]
        self.got = [r | {"event": json.loads(r["frame"])} for r in records if r["kind"] == "got"]
        self.greetings = [got for got in self.got if "resume_token" in got["event"]]
        firsts = {got["event"].get("server_event_seq"): got["event"] for got in reversed(self.got)}
        self.log = [firsts[number] for number in sorted(firsts.keys() - {None})]
        self.ending = _ending(self.got[-1]["event"]) if self.got else None
        self.claims = claims[self.greetings[0]["event"]["session"]["id"]] if self.greetings else []

    def blows(self, processes, since, until):
        """The faults in that time that could cost one of these processes its sessions."""
        return [
            fault
            for fault in self.faults
            if fault["fault"] in _BLOWS
            and not processes.isdisjoint(fault["targets"])
            and fault["at"] <= until
            and since <= self._aftermath(fault.get("until", until))
        ]

    def _aftermath(self, mended):
        """While Redis is frozen, a process cannot find out what has become of it."""
        end = mended + _AFTERMATH_SECONDS
        for fault in self.faults:
            if fault["fault"] == "freeze_redis" and fault["at"] < end:
                end += max(fault.get("until", end) - max(fault["at"], mended), 0)
        return end

    def forgettings(self, at):
        forgets = (fault for fault in self.faults if fault["fault"] == "forget")
        return [f for f in forgets if f["at"] <= at <= f.get("until", at) + FORGETTING_SECONDS]

    def lost_a_writer(self, since, until):
        """Whether its gateway or worker changed in that time, or was struck."""
        dials = [record for record in self.records if record["kind"] == "dialled"]
        changes = [*(claim["at"] for claim in self.claims), *(got["at"] for got in self.greetings)]
        changes += [r["at"] for r in self.records if r["kind"] in ("dialled", "left", "closed")]
        workers = [claim["process"] for claim in self.claims if claim["at"] <= until]
        writers = {dials[-1]["gateway"], *workers[-1:]}
        return any(since <= at <= until for at in changes) or self.blows(writers, since, until)

    def sockets(self):
        mine = [record for record in self.records if "socket" in record]
        for _, records in groupby(mine, key=lambda record: record["socket"]):
            if (records := list(records))[0]["kind"] == "dialled":
                socket = records[0]["socket"]
                yield records, [got["event"] for got in self.got if got["socket"] == socket]


def _ending(event):
    if event["type"] == "error":
        return event["error"]["code"]
    return event.get("reason") if event["type"].startswith("session.") else None


def one_socket_and_one_worker(call):
    if any(event.get("delta") == POISON for event in call.log):
        yield "P1", "input on a replaced socket took effect"
    for earlier, later in pairwise(call.greetings):
        old, new = (got["event"]["attachment_generation"] for got in (earlier, later))
        if new <= old and not call.forgettings(later["at"]):
            yield "P1", "two sockets had one generation"


def events_come_once_in_order(call):
    for (dialled, *_), events in call.sockets():
        numbers = [event["server_event_seq"] for event in events if "server_event_seq" in event]
        if numbers != list(range(dialled["cursor"] + 1, dialled["cursor"] + 1 + len(numbers))):
            yield "P2", f"after {dialled['cursor']}, socket {dialled['socket']} got {numbers}"
    meanings = {}
    for got in call.got:
        number = got["event"].get("server_event_seq")
        if number and meanings.setdefault(number, got["frame"]) != got["frame"]:
            yield "P2", f"event {number} was {meanings[number]} and then {got['frame']}"


def input_takes_effect_once_in_order(call):
    said = [event["audio"] for event in call.said if "audio" in event]
    heard = [event["delta"] for event in call.log if event["type"] == DELTA]
    heard = [audio for audio in heard if audio != POISON]
    if len(set(heard)) < len(heard):
        yield "P8", "a frame took effect twice"
    if heard != (said if call.ending == "client_close" else said[: len(heard)]):
        yield "P3", f"{len(said)} frames were sent, and the {len(heard)} that came back differ"
    acked = 0
    for got in call.got:
        stored = got["event"].get("last_received_client_event_seq", acked)
        if stored < acked and not call.forgettings(got["at"]):
            yield "P3", f"input {acked} was acknowledged, and then Redis had only {stored}"
        if got["event"]["type"] == "session.input_ack":
            acked = got["event"]["client_event_seq"]


def only_its_gateway_closes_a_socket(call):
    for records, events in call.sockets():
        dialled, last = records[0], records[-1]
        is_attached = events and "resume_token" in events[0] and not _ending(events[-1])
        has_cause = call.blows({dialled["gateway"]}, last["at"], last["at"])
        if is_attached and last["kind"] == "closed" and not has_cause:
            yield "P4", f"{dialled['gateway']} closed socket {last['socket']} with no fault"


def responses_and_sessions_end_once(call):
    running, seen = None, set()
    for event in call.log:
        if event["type"] == "response.created":
            if running or event["response"]["id"] in seen:
                yield "P5", f"{event['response']['id']} began out of turn"
            seen.add(running := event["response"]["id"])
        elif event["type"] == "response.done":
            if event["response"]["id"] != running:
                yield "P5", f"{event['response']['id']} ended while it was not running"
            if event["response"]["status"] != "completed" and call.ending == "client_close":
                yield "P4", f"{running} ended as {event['response']['status']}"
            running = None
        elif event.get("response_id", running) != running:
            yield "P5", f"{event['type']} came outside its response"
        elif _ending(event) and (running or event is not call.log[-1]):
            yield "P5", f"event {event['server_event_seq']} is an error or an end, out of place"


def no_resume_counts_twice(call):
    for greeting in call.greetings:
        if greeting["event"]["attachment_generation"] > greeting["socket"]:
            yield "P8", "there were more generations than sockets"


def it_ends_for_a_good_reason(call):
    if not call.greetings:
        for got in call.got:
            if not (got["event"]["error"].get("retryable") or call.forgettings(got["at"])):
                yield "progress", f"an open was refused for good: {got['frame']}"
        return
    began, ended = call.greetings[0]["at"], call.got[-1]["at"]
    blows = call.blows({claim["process"] for claim in call.claims}, began, ended)
    crashes = sum(blow["fault"] in _CRASHES for blow in blows)
    if call.ending in ("state_lost", "invalid_resume_token", "session_resume_expired"):
        is_good = any(call.lost_a_writer(f["at"], ended) for f in call.forgettings(ended))
    else:
        # One that outlasts three workers in quick succession is taken for their killer.
        is_good = call.ending == "client_close" or (call.ending == "crash_loop" and crashes >= 3)
    if not is_good:
        yield "progress" if call.ending is None else "P4", f"it ended with {call.ending}"


_OF_EACH_CALL = (
    one_socket_and_one_worker,
    events_come_once_in_order,
    input_takes_effect_once_in_order,
    only_its_gateway_closes_a_socket,
    responses_and_sessions_end_once,
    no_resume_counts_twice,
    it_ends_for_a_good_reason,
)


def _of_the_fleet(history):
    for sample in history.all("backlog"):
        if sample["bytes"] > _MOST_BACKLOG[sample["log"]]:
            yield "P6", f"a flood left {sample['bytes']} bytes of {sample['log']}"
    for left in history.all("left_over"):
        yield "P7", f"after the last call: {left['what']}"
    for stuck in history.all("stuck"):
        yield "progress", stuck["what"]
    for exit in history.all("exited"):
        if exit["status"] != 0:
            yield "progress", f"{exit['process']} exited with {exit['status']}"
    for logged in history.all("logged"):
        if "Traceback" in logged["line"]:
            yield "progress", f"{logged['process']} raised: {logged['line'][-300:]}"


def calls_in(history):
    faults, claims = history.all("fault"), defaultdict(list)
    for logged in history.all("logged"):
        if '"session claimed"' in logged["line"]:
            claims[json.loads(logged["line"])["session"]].append(logged)
    return {name: Call(records, faults, claims) for name, records in history.by_call().items()}


def violations(history):
    """Each as its promise and a sentence."""
    found = list(_of_the_fleet(history))
    for name, call in calls_in(history).items():
        for check in _OF_EACH_CALL:
            found += [(promise, f"{name}: {what}") for promise, what in check(call)]
    return found


def counts(history):
    calls = calls_in(history).values()
    return {
        "faults": dict(Counter(fault["fault"] for fault in history.all("fault")).most_common()),
        "ends": dict(Counter(c.ending if c.greetings else "never opened" for c in calls)),
        "events": sum(len(call.log) for call in calls),
        "resumes": sum(len(call.greetings[1:]) for call in calls),
        "takeovers": sum(len(call.claims[1:]) for call in calls),
        "rewrites": sum('"rewriting"' in logged["line"] for logged in history.all("logged")),
    }
