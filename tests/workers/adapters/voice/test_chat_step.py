"""The chat step's pages, shared instructions, sampling and graphs. CUDA cases need a GPU."""

import random

import pytest
from msgspec.structs import replace

from stayline.engine import Sampling
from tests.workers.adapters.voice.driver import Driver, prompt, reused

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

INSTRUCTIONS = prompt(100, 1).tokens


def test_calls_with_the_same_instructions_store_and_prefill_them_once(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=250, instruction_tokens=100)
    prompts = {id: prompt(5, 6, seed=id, start=INSTRUCTIONS) for id in "abcde"}
    before = reused()
    driver.step(a=prompts["a"], b=prompts["b"])
    driver.step(c=prompts["c"], d=prompts["d"])
    # The pages outlive the call that wrote them.
    driver.step(abort=["a"], e=prompts.pop("e"))
    driver.finish(a2=(other := prompt(50, 6)))
    assert (reused() - before, driver.largest_batch) == (400, 5)
    for id, asked in (prompts | {"a2": other}).items():
        assert driver.written[id] == driver.alone(asked)[: 2 if id == "a" else None], id


def test_a_part_of_the_instructions_or_a_conversation_is_not_shared(folder_of, device):
    driver = Driver(folder_of("llama"), device, instruction_tokens=100)
    driver.finish(first=(first := prompt(20, 2, start=INSTRUCTIONS)))
    before = reused()
    driver.finish(part=prompt(21, 2, start=INSTRUCTIONS[:99]))
    assert reused() == before
    driver.finish(same=first)
    assert reused() - before == 100


def test_new_instructions_in_one_call_do_not_change_the_other_call(folder_of, device):
    driver = Driver(folder_of("llama"), device, instruction_tokens=100)
    kept, changed = prompt(5, 8, start=INSTRUCTIONS), prompt(60, 4, start=INSTRUCTIONS[:50])
    driver.step(a=prompt(6, 8, start=INSTRUCTIONS), b=kept)
    driver.finish(a=changed)
    assert driver.written == {"a": driver.alone(changed), "b": driver.alone(kept)}


def test_random_turns_in_a_small_budget_match_generate_and_leak_no_page(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=90, instruction_tokens=20)
    # Unwritten memory may hold anything, and no row may read it.
    for layer in driver.runner._cache._layers:
        for stored in layer:
            stored.fill_(float("nan"))
    chance, latest = random.Random(0), {}
    for step in range(40):
        id, start = chance.choice("abcdef"), INSTRUCTIONS[chance.choice([0, 1]) :][:20]
        latest[id] = prompt(chance.randint(1, 20), chance.randint(1, 6), seed=step, start=start)
        driver.step(**{id: latest[id]})
    driver.finish()
    assert driver.written == {id: driver.alone(asked) for id, asked in latest.items()}
    driver.step(abort=list(latest))
    assert driver.runner._cache.free == 90


def test_an_exported_cache_outlives_its_pages_and_an_incomplete_one_is_ignored(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=60)
    driver.finish(old=(asked := prompt(40, 5)))
    cache = driver.export("old")
    driver.finish(other=prompt(50, 5))
    for id, state in [("whole", cache), ("cut", replace(cache, layers=cache.layers[:1]))]:
        driver.step(state=state, **{id: asked})
        driver.finish()
        assert driver.written[id] == driver.written["old"]
        driver.finish(other=prompt(50, 5, seed=id))


def test_an_imported_cache_that_waits_for_pages_is_not_shared_and_can_move_on(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=150, instruction_tokens=100)
    driver.finish(old=(asked := prompt(5, 4, start=INSTRUCTIONS)))
    cache = driver.export("old")
    driver.step(abort=["old"], busy=prompt(100, 40, seed=1))
    driver.step(state=cache, waits=asked)
    assert driver.export("waits").tokens == list(asked.tokens[:-1])
    driver.step(abort=["busy"], paused=["waits"], new=(other := prompt(6, 4, start=INSTRUCTIONS)))
    driver.finish()
    assert driver.written["new"] == driver.alone(other)
    assert driver.written["waits"] == driver.written["old"]


def test_a_batch_samples_as_each_row_does_alone(device):
    import torch

    from workers.adapters.voice.local.sampling import NOT_FINITE, choose

    logits = torch.tensor([[2.0, 1.9, 0.0, -1.0]] * 4 + [[-1.0, -1.1, -3.0, -3.0]] * 2).to(device)
    logits[5, 2] = float("nan")
    penalized = Sampling(max_tokens=9, repetition_penalty=1.2)
    rows = [
        (penalized, []),
        (penalized, [0]),
        (penalized, [0, 1, 0, 0]),
        (Sampling(max_tokens=9, temperature=50, seed=3), [2]),
        (penalized, [0]),
        (Sampling(max_tokens=9, temperature=1), []),
    ]
    # At this temperature each token has about a quarter of the probability.
    drawn = int(random.Random("3/1").random() * 4)
    assert drawn != 0
    assert choose(logits, rows).tolist() == [0, 1, 0, drawn, 1, NOT_FINITE]


def test_a_step_reads_from_the_device_once(folder_of, device):
    import torch

    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            names = ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__")
            self.count += function.__name__ in names
            return function(*args, **kwargs or {})

    driver = Driver(folder_of("qwen3"), device)
    driver.step(a=prompt(5, 9, temperature=1), b=prompt(9, 9, repetition_penalty=1.2))
    with Reads() as reads:
        driver.step(c=prompt(7, 9), d=prompt(8, 9, temperature=1))
    assert (reads.count, driver.largest_batch) == (1, 4)


class CallingRecorder:
    """Stands in for CUDA on a CPU: a replay calls the work again, on the same buffers."""

    def __init__(self, device):
        pass

    def record(self, work):
        work()
        return work


@pytest.fixture
def graphs(device, monkeypatch):
    from workers.adapters.voice.local import graphs, kv

    if device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", CallingRecorder)
        monkeypatch.setattr(kv, "_stores_by_head", lambda _: False)
    return graphs


def test_in_bfloat16_a_graph_gives_the_logits_of_a_pass_without_one(
    folder_of, device, graphs, monkeypatch
):
    import torch

    driver = Driver(folder_of("qwen3"), device, dtype="bfloat16")
    driver.runner.capture_graphs(rows=4, tokens=128)
    replay, pairs = graphs.Graphs.replay, []

    def both(self, table):
        pairs.append((replay(self, table).clone(), driver.runner._passes._decode_table(table)))
        return pairs[-1][0]

    monkeypatch.setattr(graphs.Graphs, "replay", both)
    driver.finish(**{id: prompt(length, 4) for id, length in zip("abc", (3, 40, 90), strict=True)})
    assert len(pairs) == 3
    for replayed, direct in pairs:
        torch.testing.assert_close(replayed, direct, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gpt2"])
def test_graphs_give_the_tokens_of_generate(folder_of, device, kind, graphs, monkeypatch):
    shapes, replay = set(), graphs.Graphs.replay
    monkeypatch.setattr(
        graphs.Graphs, "replay", lambda self, table: shapes.add(table.shape) or replay(self, table)
    )
    driver = Driver(folder_of(kind), device)
    driver.runner.capture_graphs(rows=6, tokens=135)
    # The longest row passes from one graph to the next, and then outgrows the largest graph.
    prompts = {"long": prompt(125, 14)} | {id: prompt(3, 3, seed=id) for id in "abcd"}
    driver.finish(**prompts)
    assert driver.written == {id: driver.alone(asked) for id, asked in prompts.items()}
    assert {(rows, columns - 2) for rows, columns in shapes} == {(6, 128), (1, 128), (1, 135)}
