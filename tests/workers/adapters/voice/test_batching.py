"""With continuous batching, each request gets the same tokens as from transformers' `generate`."""

import pytest

from stayline.engine import Prompt, Sampling
from tests.support.models import ARCHITECTURES
from tests.workers.adapters.voice.driver import Driver, prompt, reused

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "real"])
def test_requests_that_join_and_leave_match_generate(folder_of, device, kind):
    driver = Driver(folder_of(kind), device)

    def chat(text, max_tokens):
        tokens = driver.model.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )
        return Prompt(tokens=tuple(tokens), sampling=Sampling(max_tokens=max_tokens))

    joining = {
        0: {"a": chat("Tell me a story.", 45), "b": chat("What is the capital of France?", 12)},
        3: {"long": chat("Sum this up. " + "The cat sat on the mat, and slept. " * 30, 10)},
        5: {"gone": chat("Count to a hundred.", 40)},
        17: {"c": chat("Why is the sky blue, and not green or red?", 20)},
    }
    for step in range(20):
        driver.step(abort=["gone"] if step == 9 else [], **joining.get(step, {}))
    driver.finish()
    assert driver.largest_batch == 4
    assert (driver.model.empty_layers is None) == (kind == "lfm2")
    for id, asked in (pair for prompts in joining.values() for pair in prompts.items()):
        assert driver.written[id] == driver.alone(asked)[: 4 if id == "gone" else None], id


def test_a_prompt_may_be_embeddings(folder_of, device):
    import torch

    driver = Driver(folder_of("llama"), device)
    embeddings = torch.randn(300, 32, generator=torch.Generator().manual_seed(0)).to(device)
    asked = Prompt(embeddings=embeddings, sampling=Sampling(max_tokens=10))
    driver.finish(a=prompt(5, 20), b=asked)
    assert driver.written["b"] == driver.alone(asked)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_next_turn_prefills_only_new_tokens(folder_of, device, kind):
    driver = Driver(folder_of(kind), device)
    driver.step(a=(first := prompt(30, 10)), b=prompt(9, 60))
    while "a" in driver.running:
        driver.step()
    # The caller heard only four tokens of the answer.
    second, before = prompt(7, 10, start=[*first.tokens, *driver.written["a"][:4]]), reused()
    driver.finish(a=second)
    assert reused() - before == 34
    assert driver.written == {"a": driver.alone(second), "b": driver.alone(prompt(9, 60))}


def test_sampling_depends_on_the_seed_and_not_on_the_batch(folder_of, device):
    driver = Driver(folder_of("llama"), device)
    sampled = [
        Prompt(tokens=(5, 6), sampling=Sampling(max_tokens=9, temperature=0.1, seed=n))
        for n in (1, 2)
    ]
    driver.finish(alone=sampled[0])
    driver.finish(other=sampled[1], together=sampled[0])
    assert driver.written["alone"] == driver.written["together"] != driver.written["other"]


def test_over_budget_the_oldest_idle_cache_is_evicted_then_turns_wait(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=300)
    prompts = {id: prompt(100, 5, seed=id) for id in "abc"}
    for id, asked in prompts.items():
        driver.finish(**{id: asked})
    for id, kept in [("b", 99), ("a", 0)]:
        before = reused()
        driver.finish(**{id: prompts[id]})
        assert reused() - before == kept
    driver.finish(**prompts)
    assert driver.largest_batch == 2
    assert driver.written == {id: driver.alone(asked) for id, asked in prompts.items()}


def test_a_paused_answer_that_lost_its_cache_evicts_no_running_answer(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=100)
    prompts = {"a": prompt(30, 20), "b": prompt(20, 20), "c": prompt(20, 20, seed=1)}
    driver.step(a=prompts["a"])
    driver.step(paused=["a"], b=prompts["b"], c=prompts["c"])
    driver.step()
    assert {id: len(tokens) for id, tokens in driver.written.items()} == {"a": 1, "b": 2, "c": 2}
    driver.finish()
    assert driver.written == {id: driver.alone(asked) for id, asked in prompts.items()}


def test_the_unused_pages_of_an_interrupted_answer_are_taken_before_any_cache(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=100)
    driver.step(cut=prompt(20, 60))
    driver.step(paused=["cut"], other=prompt(60, 1))
    before = reused()
    driver.finish(cut=prompt(20, 1))
    assert reused() - before == 19


def test_a_long_call_does_not_change_a_short_one_of_a_model_with_long_rope(folder_of, device):
    driver = Driver(folder_of("phi3"), device)
    driver.finish(short=prompt(5, 12), long=prompt(50, 12))
    assert driver.written["short"] == driver.alone(prompt(5, 12))


def test_out_of_memory_splits_the_batch_and_fails_only_what_does_not_fit_alone(folder_of, device):
    import torch

    driver = Driver(folder_of("llama"), device)
    driver.finish(idle=prompt(20, 2))
    driver.step(short=prompt(5, 10), long=prompt(50, 10), other=prompt(6, 10))

    def too_little_memory(_, __, arguments):
        rows, *_, tokens = arguments["attention_mask"].shape
        if rows > 1 or tokens > 40:
            raise torch.OutOfMemoryError

    # Fail in the last layer, after the first layer has written its keys.
    last_layer = driver.model.module.model.layers[-1]
    with last_layer.register_forward_pre_hook(too_little_memory, with_kwargs=True):
        driver.finish()
    assert {id: error.code for id, error in driver.failed.items()} == {"long": "out_of_memory"}
    assert driver.written["short"] == driver.alone(prompt(5, 10))
    assert driver.written["other"] == driver.alone(prompt(6, 10))
    before = reused()
    driver.finish(idle=prompt(20, 2))
    assert reused() - before == 19


def test_a_turn_that_exceeds_the_whole_budget_fails_and_blocks_no_other(folder_of, device):
    driver = Driver(folder_of("llama"), device, budget=50)
    driver.finish(long=prompt(46, 5), fits=prompt(45, 5))
    assert {id: error.code for id, error in driver.failed.items()} == {"long": "out_of_memory"}
    assert driver.written["fits"] == driver.alone(prompt(45, 5))


def test_an_error_in_a_batch_fails_only_its_request(folder_of, device):
    driver = Driver(folder_of("llama"), device)
    driver.step(good=prompt(5, 10), bad=prompt(6, 10))
    (poison,) = driver.written["bad"]

    def fail_on_poison(_, inputs):
        if (inputs[0] == poison).any():
            raise ValueError("poison")

    with driver.model.module.model.embed_tokens.register_forward_pre_hook(fail_on_poison):
        driver.finish()
    assert list(driver.failed) == ["bad"]
    assert driver.written["good"] == driver.alone(prompt(5, 10))
