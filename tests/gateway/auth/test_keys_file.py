"""Reading the keys file, and adding to it with `stayline keys new`."""

import asyncio

import pytest
from structlog.testing import capture_logs

from gateway.auth.keys import Keys, add_key, key_digest
from stayline import StaylineError
from tests.support.command import stayline
from tests.support.waiting import until
from workers.adapters.parrot import Parrot

DIGEST = key_digest("k")
PLAIN = f'# Ours\n[tenants.acme]\nkeys = ["{DIGEST}"]  # since May\nmax_sessions = 2\n'


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f'# Ours\ntenants = {{ acme = {{ keys = ["{DIGEST}"], max_sessions = 2 }} }}'.encode(),
        f'# Ours\ntenants.acme.keys = ["{DIGEST}"]\ntenants.acme.max_sessions = 2'.encode(),
    ],
    ids=["plain", "notepad", "powershell", "inline", "dotted"],
)
def test_adding_a_key_keeps_the_rest_of_the_file(tmp_path, content):
    (file := tmp_path / "keys.toml").write_bytes(content)
    file.chmod(0o640)
    added = [add_key(file, "acme"), add_key(file, "new.co")]
    owners = [Keys(file).owners[key_digest(key)] for key in ("k", *added)]
    limits = [(name, tenant.max_sessions) for name, tenant in owners]
    assert limits == [("acme", 2), ("acme", 2), ("new.co", None)]
    assert ("# Ours" in file.read_text(), file.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tenants.acme\n", "line 1"),
        ("[tenant.acme]\n", "unknown field `tenant`"),
        ("[tenants.acme]\nmax_session = 1", "tenant acme: Object contains unknown field"),
        ("[tenants.acme]\nmax_sessions = -1", "$.max_sessions"),
        ('[tenants.acme]\nkeys = ["sk-hunter2"]', "List digests"),
        ('[tenants."a/b"]', "'a/b': use 1 to 64 letters"),
        (PLAIN + PLAIN.replace("acme", "twin"), "acme and twin share a key"),
    ],
)
def test_an_invalid_file_is_reported_and_left_unchanged(tmp_path, text, cause):
    (file := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(StaylineError) as raised:
        add_key(file, "acme")
    assert cause in raised.value.message
    assert ("hunter2" in raised.value.message, file.read_text()) == (False, text)


async def test_the_last_valid_keys_apply_when_the_file_becomes_invalid(site, tmp_path):
    (file := tmp_path / "keys.toml").write_text(PLAIN)
    url = (await site.gateway(keys=file)).url
    with capture_logs() as logs:
        file.write_text("[oops")
        await until(lambda: any(log["event"] == "keys not reloaded" for log in logs))
    assert (await site.rest(url, "/v1/models", "k"))[0] == 200


async def test_a_model_that_nobody_serves_gets_one_warning_with_the_nearest_name(site, tmp_path):
    def warnings():
        found = [log for log in logs if log["event"].startswith("keys file names a model")]
        return sorted((log["tenant"], log["model"], log.get("did_you_mean")) for log in found)

    (file := tmp_path / "keys.toml").write_text(PLAIN + 'models = ["Voice", "parrot", "x"]\n')
    for model in ("voice", "parrot"):
        await site.worker(Parrot(), model=model)
    with capture_logs() as logs:
        await site.gateway(keys=file)
        await until(lambda: len(warnings()) == 2)
        file.write_text(PLAIN + 'models = ["Voice", "parot", "x"]\n')
        await until(lambda: len(warnings()) > 2)
    expected = [("acme", "Voice", "voice"), ("acme", "parot", "parrot"), ("acme", "x", None)]
    assert warnings() == expected


async def test_the_command_prints_only_the_key_and_concurrent_runs_lose_no_key(tmp_path):
    file = tmp_path / "keys.toml"
    results = await asyncio.gather(
        *(stayline("keys", "new", "acme", "--keys", file) for _ in range(3))
    )
    made = {result.out.removesuffix("\n") for result in results}
    assert set(Keys(file).owners) == set(map(key_digest, made))
    assert len(made) == 3
    assert not any(key in file.read_text() for key in made)
