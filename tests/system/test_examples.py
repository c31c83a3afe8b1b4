"""The examples run, and the docs quote them as they are."""

import asyncio
import re
import sys
from pathlib import Path

from tests.support.command import run, stayline

ROOT = Path(__file__).parents[2]
SHOUT = f"{ROOT}/examples/shout.py:Shout"


async def test_ask_and_shout(stack):
    gateway, _, checked = await asyncio.gather(
        stack.gateway(), stack.worker(SHOUT, "-opause=0"), stayline("check-adapter", SHOUT)
    )
    result = await run(
        sys.executable, ROOT / "examples/ask.py", "shout", "not so loud", gateway.url
    )
    assert (result.out, checked.status) == ("NOT SO LOUD \n", 0), (result, checked)


def test_the_docs_quote_an_example_word_for_word():
    (quoted, *_) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.S)
    assert quoted in (ROOT / "examples/shout.py").read_text()
