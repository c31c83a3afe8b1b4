import pytest

from tests.support.redises import many_redises


@pytest.fixture
async def redises():
    async with many_redises() as redises:
        yield redises
