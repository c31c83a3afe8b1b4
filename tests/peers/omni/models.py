"""vLLM-Omni's own model plugins, with scripts in place of tokenizers and weights."""

import base64
import io
import json
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import soundfile

ANSWER = "One two three four five six seven eight nine ten."
ANSWER_SECONDS = 3


def report(kind, value):
    print(json.dumps({"saw": kind, "value": value}), flush=True)


def _module(model, name="plugin"):
    return import_module(f"vllm_omni.model_executor.models.{model}.duplex.{name}")


def _encode(samples, rate, format, speed):
    if samples is None:
        return None
    assert format == "pcm"
    return base64.b64encode((np.asarray(samples) * 2**15).astype("<i2").tobytes()).decode()


class Qwen:
    """Answers whole turns. The last turn's text chooses a tool call or an endless answer."""

    stages = 3

    def __init__(self):
        tools = _module("qwen3_omni", "tools_utils")
        tools.partial_tag_overlap = lambda text, tag: 0
        tools.parse_completed_tool_call = lambda name: {
            "call_id": "call_1",
            "name": name,
            "arguments": "{}",
        }
        self.plugin = _module("qwen3_omni").Qwen3OmniDuplexPlugin(_encode)
        self.plugin.processor = SimpleNamespace(apply_chat_template=lambda messages, **_: messages)

    def outputs(self, prompt):
        report("prompt", messages := prompt["prompt"])
        if "time" in (question := str(messages[-1]["content"])):
            yield 0, "<tool_call>clock</tool_call>", None, True
            yield 2, "", None, True
            return
        yield 0, ANSWER, None, True
        for second in range(1 if "endless" in question else ANSWER_SECONDS):
            yield 2, "", np.full(24_000, 0.25), second == ANSWER_SECONDS - 1


class _FrameModel:
    stages = 2

    def outputs(self, prompt):
        duplex = prompt["model_intermediate_buffer"]["duplex"]
        samples = np.frombuffer(base64.b64decode(duplex["payload"]["audio"]), "<f4")
        if duplex["seq"] <= 1:
            config = duplex["runtime_config"]
            report("config", {name: config.get(name) for name in self.reported})
        if samples.any():
            report("frame", [len(samples), duplex["payload"]["sample_rate_hz"]])
        return self.reply(duplex, samples)

    def reply(self, duplex, samples):
        return ()


class PersonaPlex(_FrameModel):
    """Echoes each frame."""

    reported = ("personaplex_persona", "personaplex_voice_prompt")

    def __init__(self):
        _module("personaplex", "stage0").personaplex_prefill_slots = lambda *_: 1
        self.plugin = _module("personaplex").PersonaPlexDuplexPlugin(_encode)
        self._said = []

    def reply(self, duplex, samples):
        self._said = [*(self._said if duplex["seq"] > 1 else ()), samples]
        yield 1, "", np.concatenate(self._said), False


class Nemotron(_FrameModel):
    reported = ("instructions",)

    def __init__(self):
        module = _module("nemotron_voicechat")
        names = ("text_bos", "text_eos", "text_pad", "function_sotc", "function_eotc")
        special = {f"nvc_{name}_id": id for id, name in enumerate((*names, "function_eotr"))}
        special["nvc_tokenizer_ref"] = "scripted"
        tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
        module._load_tokenizer_runtime = lambda config: (special, tokenizer)
        self.plugin = module.NemotronVoiceChatDuplexPlugin(_encode)


class MiniCpm(_FrameModel):
    """Has no bundled voice, so each session needs a `ref_audio`."""

    reported = ("instructions",)

    def __init__(self):
        module = _module("minicpmo_4_5")
        module._load_tokenizer = lambda config: None
        module.load_default_prompt_audio = lambda *_, **__: None
        module.resolve_ref_audio = self._read_ref_audio
        self.plugin = module.MiniCPMO45DuplexPlugin(_encode)

    async def _read_ref_audio(self, url, model_config):
        samples, rate = soundfile.read(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        report("ref_audio", len(samples))
        return samples, rate


MODELS = {"qwen": Qwen, "personaplex": PersonaPlex, "nemotron": Nemotron, "minicpm": MiniCpm}
