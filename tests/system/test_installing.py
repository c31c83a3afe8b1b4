"""The installed package works outside the checkout."""

import sys
from pathlib import Path

import pytest

from tests.support.command import run

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


async def run_ok(*command, **options):
    result = await run(*command, **options)
    assert result.status == 0, result
    return result.out


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.manual)])
async def test_the_demo_runs_from_a_fresh_install(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    programs = tmp_path / "venv" / "bin"
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install"]
    if source == "wheel":
        # uv takes a fraction of pip's time.
        build = [sys.executable, "-m", "build", "--installer=uv"]
        await run_ok(*build, "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", programs / "python"]
    await run_ok(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    await run_ok(*install, "--quiet", package, cwd=tmp_path)
    assert "The call survived" in await run_ok(programs / "stayline", "demo", cwd=tmp_path)
    assert (tmp_path / "stayline-demo.wav").exists()
    without_extra = await run(programs / "stayline", "check-adapter", "voice", cwd=tmp_path)
    assert "install Stayline with its extra `voice`" in without_extra.failure()
    # `import stayline` must work in an app whose own modules share our other packages' names.
    for name in ("broker", "gateway", "workers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    await run_ok(programs / "python", "-c", "import stayline", cwd=tmp_path)
