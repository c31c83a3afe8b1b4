"""Each check of a sidecar's or a phone's call fails for a history that breaks it."""

import pytest

from tests.chaos.history import History
from tests.chaos.stock_checks import violations

CALL = {"kind": "stock_call", "name": "call", "session": "s", "until": 5, "ending": "client_close"}
SIDECAR = CALL | {"workload": "sidecar", "sent": 2, "heard": [0, 1], "numbers": [1, 2, 3]}
LOSS = {"kind": "lost", "session": "s", "since": 1, "at": 2}


def phone(*received_again):
    streams = [{"received": [0, 1, 2], "heard": [0, 1]}]
    streams.append({"received": list(received_again), "heard": list(received_again)})
    return CALL | {"workload": "phone", "streams": streams}


@pytest.mark.parametrize(
    ("records", "broken"),
    [
        ([SIDECAR, phone(1, 2, 9)], []),
        ([SIDECAR | {"numbers": [1, 2, 2]}], ["P2"]),
        ([SIDECAR | {"heard": [0]}], ["P3"]),
        ([SIDECAR | {"ending": "state_lost"}], ["P10"]),
        ([SIDECAR | {"ending": "state_lost"}, LOSS], []),
        ([SIDECAR | {"ending": "connection_failed"}, LOSS], ["P10"]),
        ([phone(9)], ["P3"]),
        ([phone(2, 2)], ["P2"]),
    ],
)
def test_a_history(records, broken):
    assert [promise for promise, _ in violations(History(records))] == broken
