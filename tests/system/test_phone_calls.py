"""A phone call survives kill -9 of its gateway, at default settings."""

import asyncio
import json

from stayline import Adapter
from tests.support.phones import PHONE, PROVIDERS, overlap, phoning, sound, words
from tests.support.sound import sentence
from tests.support.waiting import until

ANSWER = words(*"abcdefghijkl")


class Teller(Adapter):
    async def respond(self, context):
        heard = [item.audio.seconds for item in context.history if item.audio]
        print(json.dumps({"session": context.session.id, "heard": heard}), flush=True)
        for chunk in ANSWER:
            yield chunk


async def test_a_call_of_each_provider_survives_in_mid_sentence_and_in_mid_answer(stack, store):
    *gateways, worker = await asyncio.gather(
        *(stack.gateway() for _ in range(3)), stack.worker(f"{__file__}:Teller")
    )
    together = asyncio.Barrier(len(PROVIDERS))

    async def lose(phone, gateway, following):
        if await together.wait() == 0:
            await gateway.process.kill()
        assert (await phone.closed())[0] != 1000
        return await phone.dial(following.url)

    async def all_recorded():
        return len(await store.command("KEYS", "*:phone:*")) == len(PROVIDERS)

    async def call(provider):
        async with phoning(provider, model="teller") as phone:
            await phone.dial(gateways[0].url)
            await until(all_recorded)
            phone.unsaid += (speech := sentence(PHONE, silence=0))
            await until(lambda: len(phone.unsaid) < len(speech) / 2)
            second = await lose(phone, gateways[0], gateways[1])
            await until(lambda: len(second.heard) > PHONE.byte_count(1))
            third = await lose(phone, gateways[1], gateways[2])
            await until(lambda: third.heard.endswith(ANSWER[-1].data[-160:]))
            # A gateway that stored no position would repeat more than a second.
            assert overlap(second.heard, third.heard, sound(ANSWER)) < 1

    await asyncio.gather(*map(call, PROVIDERS))
    turns = [json.loads(line) for line in worker.process.lines if '"heard"' in line]
    assert len({turn["session"] for turn in turns}) == len(turns) == len(PROVIDERS)
    # Each turn has the speech from before and after its gateway's death.
    assert all(len(turn["heard"]) == 1 and turn["heard"][0] > 2.5 for turn in turns)
