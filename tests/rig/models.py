"""Tiny models and adapters with random weights, large enough that wrong KV changes their tokens at once."""

import json
import random
import re
from pathlib import Path

from tests.rig.forks import run_forked, scratch
from tests.rig.once import once

VOCABULARY = 320
IMAGE_TOKEN = 259  # after the 256 bytes, <s>, </s> and <pad>
IMAGE_TOKENS = 64
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 258,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for item in message.content %}"
    "{{ item.text if item.type == 'text' else '<image>' }}{% endfor %}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def random_tokens(count, seed=0):
    """Tokens that the tiny models read as printable ASCII."""
    return random.Random(seed).choices(range(94), k=count)


@once
def tiny_model(kind="llama", seed=0):
    """The folder of a model, shared by the whole run: copy it before changing it.

    Kinds: llama; gemma3 (sliding-window and full layers); mistral (every layer slides); llava (images, 64 tokens
    each); mamba and gdn (hybrids; the second is Qwen3-Next's, in bfloat16 only); mla;
    moe (eight experts) and llama4 (with `variations.LLAMA4`).
    A token is a byte, and there is a chat template.
    """
    folder = scratch() / f"{kind}-{seed}"
    run_forked(_write_model, folder, kind, seed)
    return folder


def tiny_adapter(folder, seed=0):
    """Write a LoRA adapter for the tiny llama, over any that is already there."""
    run_forked(_write_adapter, Path(folder), seed)
    return Path(folder)


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<pad>", "<image>"])
    core.add_tokens([f"<{token}>" for token in range(core.get_vocab_size(), VOCABULARY)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def _config(kind):
    import transformers as hf

    match kind:
        case "llama":
            return hf.LlamaConfig(**SHAPE)
        case "mistral":
            return hf.MistralConfig(**SHAPE, sliding_window=80)
        case "gemma3":
            layers = ["sliding_attention", "full_attention"] * 2
            return hf.Gemma3TextConfig(
                **SHAPE, head_dim=32, sliding_window=80, layer_types=layers, tie_word_embeddings=False
            )
        case "mamba":
            return hf.GraniteMoeHybridConfig(
                **SHAPE,
                layer_types=["mamba", "attention"] * 2,
                num_local_experts=0,
                num_experts_per_tok=0,
                shared_intermediate_size=256,
                mamba_n_heads=8,
                mamba_d_state=16,
                position_embedding_type="rope",
            )
        case "gdn":
            heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
            return hf.Qwen3NextConfig(
                **SHAPE | heads,
                head_dim=32,
                linear_key_head_dim=16,
                linear_value_head_dim=32,
                layer_types=["linear_attention"] * 3 + ["full_attention"],
                num_experts=4,
                num_experts_per_tok=2,
                moe_intermediate_size=128,
                shared_expert_intermediate_size=128,
            )
        case "mla":
            shape = SHAPE | {"num_key_value_heads": 4}
            return hf.DeepseekV2Config(**shape, first_k_dense_replace=4, q_lora_rank=None, num_experts_per_tok=2)
        case "moe":
            return hf.Qwen3MoeConfig(
                **SHAPE, head_dim=32, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128
            )
        case "llama4":
            text = hf.Llama4TextConfig(
                **SHAPE | {"max_position_embeddings": 65536},
                head_dim=32,
                intermediate_size_mlp=256,
                interleave_moe_layer_step=99,
                num_local_experts=2,
                no_rope_layers=[1, 0, 1, 0],
                floor_scale=32,  # from this token on, and not from the 8,192nd, the temperature matters
                attention_chunk_size=256,
            )
            sizes = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)
            vision = hf.Llama4VisionConfig(
                hidden_size=32,
                intermediate_size=128,
                num_hidden_layers=1,
                num_attention_heads=2,
                image_size=28,
                patch_size=14,
                **sizes,
            )
            tokens = {"image_token_index": IMAGE_TOKEN, "boi_token_index": 260, "eoi_token_index": 261}
            return hf.Llama4Config(text_config=text, vision_config=vision, **tokens)
        case "llava":
            vision = hf.CLIPVisionConfig(
                hidden_size=64,
                intermediate_size=64,
                num_hidden_layers=2,
                num_attention_heads=2,
                image_size=64,
                patch_size=8,
            )
            text = hf.LlamaConfig(**SHAPE, architectures=["LlamaForCausalLM"])
            return hf.LlavaConfig(
                vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN, image_seq_length=IMAGE_TOKENS
            )
    raise ValueError(f"no tiny model of kind {kind!r}")


def _write_model(folder, kind, seed):
    import safetensors.torch
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    tokenizer = _tokenizer()
    if kind == "llama4":
        model = hf.Llama4ForConditionalGeneration(_config(kind))
        for weight in (it for it in model.parameters() if it.ndim > 1):
            weight.data.normal_(0, SHAPE["initializer_range"])
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return
    if kind != "llava":
        model = hf.AutoModelForCausalLM.from_config(_config(kind))
        for name, weight in model.named_parameters():
            if name.endswith("linear_attn.A_log"):  # or the state is forgotten within a token
                weight.data.fill_(-6)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return
    hf.LlavaForConditionalGeneration(_config(kind)).save_pretrained(folder)
    # vLLM expects the tensor names of the published checkpoints.
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    renamed = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", k): v for k, v in weights.items()
    }
    safetensors.torch.save_file(renamed, folder / "model.safetensors")
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def _write_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    rank, hidden = 8, SHAPE["hidden_size"]
    outputs = {"q_proj": hidden, "k_proj": hidden // 2, "v_proj": hidden // 2}
    weights = {}
    for layer in range(SHAPE["num_hidden_layers"]):
        for module, width in outputs.items():
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{prefix}.lora_A.weight"] = torch.randn(rank, hidden) * 0.2
            weights[f"{prefix}.lora_B.weight"] = torch.randn(width, rank) * 0.2
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [*outputs],
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
