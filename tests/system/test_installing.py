"""What a user installs runs outside the checkout."""

import sys
from pathlib import Path

import pytest

from tests.support.command import run

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


async def succeed(*command, **options):
    result = await run(*command, **options)
    assert result.status == 0, result
    return result.out


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
async def test_the_demo_runs(tmp_path, source):
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        await succeed(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    programs = tmp_path / "venv" / "bin"
    await succeed(sys.executable, "-m", "venv", programs.parent)
    await succeed(programs / "pip", "install", "--quiet", wanted, cwd=tmp_path)
    assert "The call survived" in await succeed(programs / "stayline", "demo", cwd=tmp_path)
    assert (tmp_path / "stayline-demo.wav").exists()
    without_extra = await run(programs / "stayline", "check-adapter", "voice", cwd=tmp_path)
    assert "install Stayline with its extra `voice`" in without_extra.failure()
    # An app may have packages of its own under the names of our other ones.
    for name in ("broker", "gateway", "workers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    await succeed(programs / "python", "-c", "import stayline", cwd=tmp_path)
