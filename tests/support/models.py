"""Language models for tests. torch is imported late, because most tests run without it."""

SMALLEST_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ARCHITECTURES = {
    "llama": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 16},
    # These cover a sliding window, learned positions, and a cache with more than keys and values.
    "mistral": _SHAPE | {"sliding_window": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "lfm2": _SHAPE | {"layer_types": ["conv", "full_attention"]},
}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_OTHERS = {
    "phi3": _SHAPE
    | {"original_max_position_embeddings": 32, "pad_token_id": 0, "rope_parameters": _LONG_ROPE}
}


def tiny_model(kind, seed, folder):
    """Save a tiny random model. Large weights make each token depend on all earlier tokens."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALLEST_CHAT)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 1}
    shape = (ARCHITECTURES | _OTHERS)[kind]
    config = AutoConfig.for_model(kind, initializer_range=0.3, **tokens, **shape)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
