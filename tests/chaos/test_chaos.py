"""A short run of faults, and mutation tests that show the checker catches a broken broker."""

import os
import shutil
from pathlib import Path

import pytest

import broker
from tests.chaos import faults
from tests.chaos.checker import counts, violations
from tests.chaos.run import run, run_until

pytestmark = pytest.mark.slow

SEED = 1

# For each guard: its Lua file, its code, the code that disables it, and then the promise that
# breaks together with the faults that break it.
GUARDS = {
    "generation fence": (
        "log/append.lua",
        "generation ~= stored_generation or owner ~= stored_owner or not gateway",
        "redis.call('HGET', lease_key, 'state') == 'ended'",
        ("P1", {"gateways": faults.replace_sockets}),
    ),
    "term fence": (
        "log/commit.lua",
        "term ~= stored_term or owner ~= stored_owner or not worker",
        "redis.call('HGET', lease_key, 'state') == 'ended'",
        ("P4", {"echo": faults.long_partition}),
    ),
    "resending lost writes": (
        "log/commit.lua",
        "outcome = 'gap'",
        "outcome = 'state_lost'",
        ("P4", {"redis": faults.lossy_failover}),
    ),
    "duplicate check": (
        "lib/log.lua",
        "number, stored = first - 1,",
        "number, stored = head + 0,",
        # The feed hides a duplicate log entry, so a worker must be forced to read the log.
        ("P8", {"gateways": faults.lose_replies, "echo": faults.cut_connections}),
    ),
}


@pytest.mark.timeout(240)
async def test_a_short_run_of_faults_breaks_no_promise(tmp_path):
    history = await run(SEED, faults=40, calls=8)
    if found := violations(history):
        history.save(file := tmp_path / "history.jsonl")
        pytest.fail(f"Seed {SEED}, whose history is in {file}: {found}")
    seen = counts(history)
    for calls in (seen["echo"], seen["script"]):
        assert min(calls["resumes"], calls["takeovers"], calls["ends"]["client_close"]) > 0
    assert min(seen["backends"].values()) > 0
    for calls in (seen["sidecar"], seen["phone"]):
        assert calls["ends"]["client_close"] > 0


@pytest.mark.timeout(240)
async def test_a_short_run_of_faults_changes_no_answer_of_a_call_on_pools(tmp_path):
    history = await run(SEED, faults=20, calls=4, pools=True)
    if found := violations(history):
        history.save(file := tmp_path / "history.jsonl")
        pytest.fail(f"Seed {SEED}, whose history is in {file}: {found}")
    seen = counts(history)["pools"]
    assert min(seen["answers"]["completed"], seen["takeovers in pools"]) > 0


@pytest.mark.parametrize("guard", GUARDS)
async def test_the_checker_reports_a_violation_when_a_guard_is_removed(
    guard, tmp_path, monkeypatch
):
    file, guarded, unguarded, (promise, fault_by_track) = GUARDS[guard]
    script = shutil.copytree(Path(broker.__file__).parent, tmp_path / "broker") / "lua" / file
    assert script.read_text().count(guarded) == 1
    script.write_text(script.read_text().replace(guarded, unguarded))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def is_broken(history):
        return promise in dict(violations(history))

    assert is_broken(await run_until(is_broken, SEED, fault_by_track, max_faults=30))
