"""Checkpoints for the tests: tiny random ones, and copies of real ones."""

import json
import string
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # tests and docs hold its outputs
GPT2 = "distilbert/distilgpt2"

# The byte tokenizer's id for each byte is the byte.
EOS, TOOL, VOCAB_SIZE, CONTEXT = 256, 257, 264, 256
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
LLAMA_STYLE_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.x }}{% endfor %}{% endfor %}"
    "{% if enable_thinking %}think{% endif %}{% if add_generation_prompt %}:{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "pad_token_id": None,
}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MIXED_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
PACKED = {
    "llama": _GQA,
    "qwen2": _GQA,
    "qwen3": _GQA,
    "qwen3_moe": _GQA | _MOE,
    "mistral": _GQA | {"sliding_window": 12},
    "gemma2": _GQA | _MIXED_WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": _GQA | _MIXED_WINDOW | {"query_pre_attn_scalar": 4},
    "gpt_oss": _GQA | _MIXED_WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": {"intermediate_size": 48},
    "phi3": {"intermediate_size": 48},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}
NATIVE = {
    "qwen2_moe": _GQA
    | _MOE
    | _MIXED_WINDOW
    | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "llama4_text": _GQA
    | {"intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 12}
    | {"no_rope_layers": [1, 0], "floor_scale": 8},
    "lfm2": {"num_key_value_heads": 2, "intermediate_size": 48}
    | {"layer_types": ["conv", "full_attention"]},
    "phi3:longrope": {
        "intermediate_size": 48,
        "original_max_position_embeddings": 24,
        "rope_parameters": LONGROPE,
    },
    "qwen3_5_text": _GQA
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "bloom": {},
    "mamba": {"state_size": 4},
    "openai-gpt": {},
}


def byte_tokenizer(special=("<|eos|>", "<|tool|>")):
    backend = Tokenizer(BPE({piece: byte for byte, piece in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], chat_template=CHAT_TEMPLATE
    )


def save_llama_style_tokenizer(folder):
    """Byte-fallback BPE that adds BOS, as Llama 2's does."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, "é", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    backend = Tokenizer(BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = LLAMA_STYLE_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def save_tiny(folder, architecture, seed=0, **changes):
    settings = _COMMON | (PACKED | NATIVE)[architecture] | changes
    config = AutoConfig.for_model(architecture.split(":")[0], **settings)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def plain_model(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def plain_logprobs(model, token_ids):
    """[tokens, vocabulary], from one forward pass with no cache."""
    return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def smol_folder():
    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(SMOL, revision=SMOL_REVISION, allow_patterns=files))


def smol_with_eos_zero(folder):
    """SmolLM2 with the chat's end marker declared by the tokenizer alone."""
    for file in smol_folder().iterdir():
        if file.is_file() and file.name not in ("config.json", "generation_config.json"):
            (folder / file.name).symlink_to(file)
    config = json.loads((smol_folder() / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    return folder


@torch.no_grad()
def plain_routed_experts(model, token_ids):
    """[tokens, layers, top_k], sorted, from what each router returns. A dense layer has -1."""
    config, hooks = model.config, []
    found = torch.full((len(token_ids), config.num_hidden_layers, config.num_experts_per_tok), -1)
    for number, layer in enumerate(model.model.layers):
        if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):

            def keep(module, inputs, outputs, number=number):
                [found[:, number]] = [each for each in outputs if not each.is_floating_point()]

            hooks.append(router.register_forward_hook(keep))
    model(torch.tensor([token_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found.sort().values.numpy()
