"""The checker reports each way in which a backend's promise can break."""

from types import SimpleNamespace

import pytest

from tests.chaos.backend_checks import violations


def updated(command, number=None):
    event = {"type": "session.updated", "session": {"instructions": str(command)}}
    return event | {"server_event_seq": number or command}


def check(applied=(1, 2, 3), received=None, acked=3, ending="client_close"):
    log = [updated(command) for command in applied]
    events = [*(received or log), {"type": "session.input_ack", "client_event_seq": acked}]
    records = {
        "backend received": [{"at": 1, "event": event} for event in events],
        "backend ended": [{"at": 2, "reason": ending}],
    }
    call = SimpleNamespace(
        all=records.get,
        log=log,
        ending="client_close",
        losses=[],
        faults=[],
        follows_lossy_failover=lambda at: False,
    )
    return str(list(violations(call)))


def test_a_correct_history_passes():
    assert check() == "[]"


@pytest.mark.parametrize(
    ("history", "finding"),
    [
        ({"applied": (1, 2, 2, 3)}, "took effect twice"),
        ({"applied": (1, 3)}, "were acked"),
        ({"acked": 4}, "were acked"),
        ({"received": [updated(1), updated(2, 1), updated(3)]}, "an event twice"),
        ({"received": [updated(1), updated(3)]}, "its backend got"),
        ({"ending": "session_resume_expired"}, "a backend ended with"),
    ],
)
def test_a_broken_history_is_reported(history, finding):
    assert finding in check(**history)
