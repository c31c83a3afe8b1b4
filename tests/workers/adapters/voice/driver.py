"""Steps a `ChatRunner` without an engine."""

import random

from stayline.engine import Batch, Failed, NewRequest, Prompt, RunningRequest, Sampling
from tests.support.metrics import own


class Driver:
    """Replaces the scheduler, so that a test controls the step at which each event happens."""

    def __init__(self, folder, device, budget=100_000, instruction_tokens=0, dtype="float32"):
        from workers.adapters.voice.local.chat_runner import ChatRunner
        from workers.adapters.voice.local.language_model import LanguageModel

        self.model = LanguageModel(folder, device, dtype)
        self.runner = ChatRunner(self.model, budget)
        self.written, self.failed, self.running = {}, {}, []
        self.largest_batch, self.instruction_tokens = 0, instruction_tokens

    def step(self, abort=(), state=None, paused=(), **prompts):
        from workers.adapters.voice.local.sequence import Turn

        self.running = [id for id in self.running if id not in {*abort, *prompts}]
        new, running = [], [RunningRequest(id) for id in self.running if id not in paused]
        for id, prompt in prompts.items():
            turn = Turn(0, prompt, self.instruction_tokens)
            if id in self.written:
                running.append(RunningRequest(id, (turn,)))
            else:
                new.append(NewRequest(id=id, client_id=id, row=0, input=turn, state=state))
            self.written[id] = []
        self.running += prompts
        outcomes = self.runner.step(Batch(aborted=abort, new=new, running=running))
        self.largest_batch = max(self.largest_batch, len(outcomes))
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                self.failed[outcome.id] = outcome.error
            elif outcome.output.token is not None:
                self.written[outcome.id].append(outcome.output.token)
            if isinstance(outcome, Failed) or outcome.then == "wait":
                self.running.remove(outcome.id)

    def finish(self, **prompts):
        self.step(**prompts)
        while self.running:
            self.step()

    def export(self, id):
        (exported,) = self.runner.step(Batch(export=(id,)))
        return exported.state

    def alone(self, prompt):
        import torch

        if prompt.embeddings is None:
            given = {"input_ids": torch.tensor([prompt.tokens], device=self.model.device)}
        else:
            given = {"inputs_embeds": prompt.embeddings[None]}
        shape = next(iter(given.values())).shape[:2]
        (tokens,) = self.model.module.generate(
            **given,
            attention_mask=torch.ones(shape, dtype=torch.long, device=self.model.device),
            do_sample=False,
            max_new_tokens=prompt.sampling.max_tokens,
        ).tolist()
        return [token for token in tokens[len(prompt.tokens) :] if token not in self.model.stops]


def prompt(length, max_tokens, seed=0, start=(), **sampling):
    tokens = (*start, *random.Random(f"{length}/{seed}").choices(range(100, 40_000), k=length))
    return Prompt(tokens=tokens, sampling=Sampling(max_tokens=max_tokens, **sampling))


def reused():
    return own("stage_tokens_total", stage="chat", kind="reused")
