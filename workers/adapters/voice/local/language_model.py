"""Loads a causal language model with transformers, and runs single forward passes."""

import hashlib
import inspect
import json
from math import inf
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from workers.adapters.voice.local.devices import dtype_for
from workers.adapters.voice.local.kv import Layers
from workers.adapters.voice.options import Precision

_SAMPLED_WEIGHTS = 64


class LanguageModel:
    def __init__(self, name: str, device: torch.device, precision: Precision) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        dtype = dtype_for(precision, device, on_gpu="auto")
        self.module = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self.device = device
        stops = self.module.generation_config.eos_token_id
        self.stops = {self.tokenizer.eos_token_id, *(stops if type(stops) is list else [stops])}
        config = self.module.config.get_text_config()
        self.positions: int | None = getattr(config, "max_position_embeddings", None)
        rope = getattr(config, "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self.unscaled_positions = rope["original_max_position_embeddings"] if is_long_rope else inf
        """The length above which a LongRoPE model switches to other position embeddings."""
        self.weight_bytes: int = self.module.get_memory_footprint()
        parameters = inspect.signature(self.module.forward).parameters
        # The cache parameter's name differs between releases of transformers.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._only_last = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.fingerprint = self._fingerprint()
        self.empty_layers = self._probe() if "position_ids" in parameters else None
        """An empty KV cache, or `None` if the model's cache cannot be batched."""
        self.token_bytes = sum(
            tensor.shape[0] * tensor.shape[2] * tensor.element_size()
            for layer in self.empty_layers or ()
            for tensor in layer
        )

    def forward(self, inputs: torch.Tensor, cache: Any, **arguments: Any) -> tuple[Any, Any]:
        """Run one pass over tokens or embeddings. Return each row's last logits, and the cache."""
        arguments["input_ids" if inputs.dim() == 2 else "inputs_embeds"] = inputs
        arguments[self._cache_name] = cache
        output = self.module(use_cache=True, **arguments, **self._only_last)
        return output.logits[:, -1].float(), output[self._cache_name]

    def _probe(self) -> Layers | None:
        with torch.inference_mode():
            _, cache = self.forward(torch.zeros((1, 1), dtype=torch.long, device=self.device), None)
        layers = getattr(cache, "layers", [None])
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return None
        return [(layer.keys[0, :, :0], layer.values[0, :, :0]) for layer in layers]

    def _fingerprint(self) -> str:
        """Hash the config and sampled weights. Fine-tuning changes the hash; renaming does not."""
        config = self.module.config.to_diff_dict()
        for key in ("_name_or_path", "transformers_version"):
            config.pop(key, None)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
        for weights in self.module.parameters():
            flat = weights.detach().flatten()
            sample = flat[:: max(len(flat) // _SAMPLED_WEIGHTS, 1)]
            digest.update(f"{sample.dtype}{sample.tolist()}".encode())
        return digest.hexdigest()
