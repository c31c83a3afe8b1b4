"""The checker allows `state_lost` only for a cause that docs/concepts/guarantees.md lists.

In each history, a call on gateway-1 and worker-1 has received three events. Replication stops at
second 100, the replica takes over at second 101, and the call ends at second 103.
"""

import json

import pytest

from tests.chaos.checker import violations
from tests.chaos.history import History
from tests.chaos.lost_writes import is_restored, losses

LEASE = {
    "gateway": "gateway-1@a",
    "gateway_owner": "socket-1",
    "worker": "worker-1@b",
    "worker_owner": "claim-1",
    "events_head": "3",
    "commands_head": "3",
}
WITHOUT_WORKER = {field: value for field, value in LEASE.items() if field != "worker"}

# The lease as the replica has it, for each kind of loss.
LOST_EVENTS = LEASE | {"events_head": "2"}
LOST_INPUT = LEASE | {"commands_head": "2"}
LOST_FOLLOW = LEASE | {"events_unseen": "1"}
LOST_CLAIM = WITHOUT_WORKER | {"worker_owner": "claim-0"}
LOST_RESUME = LEASE | {"gateway_owner": "socket-0"}
LOST_OPEN = None


def fault(name, *targets, at=101.5, seconds=1):
    return [{"at": at, "kind": "fault", "fault": name, "targets": targets, "until": at + seconds}]


def failover(replica, primary=LEASE, *, since=100, at=101, session="ours", **more):
    lost = {"at": at, "kind": "lost", "since": since, "session": session, **more}
    records = [lost | loss for loss in losses(primary, replica)]
    return fault("lossy_failover", at=since, seconds=at - since) + records


def client(at, kind, socket, **facts):
    return [{"at": at, "kind": kind, "call": "call-1", "socket": socket, **facts}]


def received(at, socket, **event):
    return client(at, "received", socket, frame=json.dumps(event))


def connection(at, socket, cursor, **greeting):
    greeting |= {"session": {"id": "ours"}, "resume_token": "t"}
    greeting.setdefault("attachment_generation", socket)
    connected = client(at, "connected", socket, gateway=f"gateway-{socket}", cursor=cursor)
    return connected + received(at, socket, type="session.created", **greeting)


def resume(at=101.5, **greeting):
    return client(at, "abandoned", 1) + connection(at + 0.1, 2, cursor=3, **greeting)


def operator_end(at):
    kinds = ("ended by operator", "operator's end was stored")
    return [{"at": at, "kind": kind, "call": "call-1"} for kind in kinds]


def check(records, ending="state_lost"):
    call = [{"at": 9, "kind": "began", "call": "call-1", "model": "echo"}]
    call += connection(10, 1, cursor=0)
    for number in (1, 2, 3):
        call += received(10 + number, 1, type="turn.event", server_event_seq=number)
    socket = max(record.get("socket", 1) for record in call + records)
    call += received(103, socket, type="session.closed", reason=ending)
    return violations(History(sorted(call + records, key=lambda record: record["at"])))


DOCUMENTED = {
    "events, and their worker was killed": failover(LOST_EVENTS) + fault("kill", "worker-1"),
    "events, and their worker was frozen": failover(LOST_EVENTS) + fault("freeze", "worker-1"),
    "events, and their worker was cut off just before": (
        failover(LOST_EVENTS) + fault("long_partition", "worker-1", at=98)
    ),
    "events, and their worker had handed over": failover(LOST_EVENTS, WITHOUT_WORKER),
    "events, and an operator ended the session": failover(LOST_EVENTS) + operator_end(101.5),
    "input, and its gateway was cut off": failover(LOST_INPUT) + fault("partition", "gateway-1"),
    "input, and the client resumed first": failover(LOST_INPUT) + resume(),
    "more than the rewrite window": failover(LOST_EVENTS, since=95),
    "the follow record, and the gateway was killed": (
        failover(LOST_FOLLOW) + fault("kill", "gateway-1") + resume()
    ),
    "the follow record, and the client resumed first": failover(LOST_FOLLOW) + resume(),
    "the open": failover(LOST_OPEN),
    "the claim": failover(LOST_CLAIM),
    "the last resume": failover(LOST_RESUME),
}

UNDOCUMENTED = {
    "no fault": [],
    "a killed worker, but no Redis fault": fault("kill", "worker-1"),
    "a resume, but no Redis fault": resume(),
    "a failover that lost nothing": failover(LEASE) + fault("kill", "worker-1") + resume(),
    "another session's loss": failover(LOST_OPEN, session="other") + fault("kill", "worker-1"),
    "an operator's end that failed": failover(LOST_EVENTS) + operator_end(101.5)[:1],
    "an operator's end, but no Redis fault": operator_end(101.5),
    "an operator's end after the events were restored": (
        failover(LOST_EVENTS, restored_at=101.2) + operator_end(101.5)
    ),
    "lost events alone": failover(LOST_EVENTS),
    "lost input alone": failover(LOST_INPUT),
    "a lost follow record alone": failover(LOST_FOLLOW),
    "lost events, and another worker killed": failover(LOST_EVENTS) + fault("kill", "worker-2"),
    "lost events, and the gateway killed": failover(LOST_EVENTS) + fault("kill", "gateway-1"),
    "lost events, and a resume": failover(LOST_EVENTS) + resume(),
    "lost events, and a mere delay": failover(LOST_EVENTS) + fault("delay", "worker-1"),
    "lost events that the client never had": (
        failover(LEASE, LEASE | {"events_head": "4"}) + fault("kill", "worker-1")
    ),
    "lost input, and another gateway killed": failover(LOST_INPUT) + fault("kill", "gateway-2"),
    "lost input, and the worker killed": failover(LOST_INPUT) + fault("kill", "worker-1"),
    "a worker frozen long before": failover(LOST_EVENTS) + fault("freeze", "worker-1", at=90),
    "a worker killed after the end": failover(LOST_EVENTS) + fault("kill", "worker-1", at=104),
    "a worker killed after it restored the events": (
        failover(LOST_EVENTS, restored_at=101.2) + fault("kill", "worker-1")
    ),
    "a resume long before": failover(LOST_INPUT) + resume(at=90),
    "a resume after the input was restored": failover(LOST_INPUT, restored_at=101.2) + resume(),
    "a loss long before": failover(LOST_CLAIM, since=50, at=51),
    "a loss after the end": failover(LOST_CLAIM, since=104, at=105),
}


@pytest.mark.parametrize("lost", DOCUMENTED)
def test_state_lost_with_a_documented_cause_is_allowed(lost):
    assert check(DOCUMENTED[lost]) == []


@pytest.mark.parametrize("situation", UNDOCUMENTED)
def test_state_lost_without_a_documented_cause_is_reported(situation):
    assert check(UNDOCUMENTED[situation]) == [("P4", "call-1: the call ended with state_lost")]
    assert check(UNDOCUMENTED[situation], "client_close") == []


@pytest.mark.parametrize("ending", ["session_resume_expired", "invalid_resume_token"])
def test_a_refused_resume_is_allowed_after_a_lost_resume_but_not_after_lost_events(ending):
    assert check(failover(LOST_RESUME), ending) == []
    assert check(failover(LOST_EVENTS) + fault("kill", "worker-1"), ending)


def test_a_resume_may_lack_acknowledged_input_only_if_redis_lost_that_input():
    records = received(100.5, 1, type="session.input_ack", client_event_seq=3)
    records += resume(last_received_client_event_seq=2)
    assert check(records + failover(LOST_INPUT), "client_close") == []
    assert "P3" in dict(check(records + failover(LOST_EVENTS), "client_close"))


def test_two_sockets_may_share_a_generation_only_to_replay_an_ended_session():
    def resumed(socket, generation=2, stored=5):
        greeting = {"attachment_generation": generation, "last_received_client_event_seq": stored}
        return connection(socket + 90, socket, cursor=3, **greeting)

    ack = received(99, 3, type="session.input_ack", client_event_seq=6)
    assert check(resumed(2) + resumed(3), "client_close") == []
    for later in (resumed(3, stored=6), resumed(3) + ack, resumed(3) + resumed(4, generation=3)):
        assert "P1" in dict(check(resumed(2) + later, "client_close"))
    assert "P1" in dict(check(resumed(2, generation=1), "client_close"))


@pytest.mark.parametrize("replica", [LOST_EVENTS, LOST_INPUT, LOST_FOLLOW])
def test_a_loss_counts_as_restored_only_when_its_own_writer_has_caught_up(replica):
    (loss,) = losses(LEASE, replica)
    assert is_restored(loss, LEASE)
    assert not is_restored(loss, replica)
    assert not is_restored(loss, LEASE | {"worker_owner": "claim-2", "gateway_owner": "socket-2"})
    assert not is_restored(loss, {})
