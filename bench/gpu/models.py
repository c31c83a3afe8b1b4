"""Saves a chat model with random weights in a real model's shape, so that nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES: dict[str, tuple[Any, ...]] = {
    "Qwen3-4B": ("qwen3", 151_936, 2560, 9728, 36, 32, 8, 128),
    "SmolLM2-135M": ("llama", 49_152, 576, 1536, 30, 9, 3, 64),
    "tiny": ("llama", 256, 32, 64, 2, 4, 2, 8),
}


def save_random_model(shape: str, device: torch.device, folder: Path) -> tuple[int, int]:
    """Return the bytes of the weights, and the bytes of KV cache for one token.

    The model has no stop token, so every answer runs to its limit.
    """
    config = AutoConfig.for_model(
        **dict(zip(_FIELDS, SHAPES[shape], strict=True)),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    token_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return model.get_memory_footprint(), token_values * dtype.itemsize
