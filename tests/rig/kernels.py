"""Plain torch stand-ins for the CPU kernels that the official vLLM wheel lacks.

They replace arithmetic only. The scheduler, the block manager, the model runner and every connector call are vLLM's.
"""

import importlib.util
import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.rig import state_kernels

FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _spans(slots, starts):
    """Each request of a batch: its row in the runner's state, and where its tokens begin and end in the batch."""
    return [(slot, *span) for slot, span in zip(slots.tolist(), itertools.pairwise(starts.tolist()), strict=False)]


def init_cpu_memory_env(nodes):
    """Would bind memory to a NUMA node."""


def get_scheduler_metadata(*arguments):
    """Would divide attention among threads."""


def gather_block_table_cpu(table, out, slots, lengths, padded_rows):
    for row, slot in enumerate(slots.tolist()):
        length = int(lengths[slot])
        out[row, :length] = table[slot, :length]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for slot, begin, end in _spans(slots, starts) if enabled else ():
        own = positions[begin:end]
        out[begin:end] = table[slot, own // block_size].long() * block_size + own % block_size


def compute_slot_mapping_kernel_impl(starts, positions, table, out, block_size):
    """The same for the older runner, whose rows are in the order of the batch."""
    compute_slot_mapping_cpu(table, out, torch.arange(len(starts) - 1), starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, tokens, prefill_lengths, computed):
    for slot, begin, end in _spans(slots, starts):
        done, total = int(computed[slot]), int(prefill_lengths[slot])
        if done < total:
            stop = done + end - begin
            input_ids[begin:end] = tokens[slot, done:stop]
            next_tokens[..., slot] = tokens[slot, stop] if stop < total else 0


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    targets = torch.zeros(count, dtype=torch.int64)
    for slot, begin, end in _spans(slots, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: end - begin]
        targets[begin : begin + len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, begin, end) in enumerate(_spans(slots, starts)):
        done = int(computed[slot])
        positions[begin:end] = torch.arange(done, done + end - begin)
        lengths[row] = done + end - begin


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, sampled, starts, lengths, prefill_lengths, *drafts):
    """Feed each decoding request its last token. This runner has no speculation, so there is one logit a request."""
    last = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[last[decoding]] = sampled[slots[decoding]].flatten().to(input_ids.dtype)
    return last


def post_update_cpu(slots, computed, last_sampled, bin_counts, sampled, counts, rejected, starts, tokens, totals):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(counts[row])].tolist():
            tokens[slot, int(totals[slot])] = last_sampled[slot] = token
            totals[slot] += 1
            if bin_counts is not None:
                bin_counts[slot, token] += 1
        scheduled = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[slot] += scheduled - int(rejected[row])


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *unused):
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if (temperature := float(temperatures[slot])) > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            weights = (logits[row].float() / (temperature if apply_temperature else 1)).softmax(-1)
            chosen[row] = torch.multinomial(weights, 1, generator=generator)
    return chosen


def silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


def gelu_tanh_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.gelu(gate, approximate="tanh"), up, out=out)


def gelu_quick(out, x):
    torch.mul(x, torch.sigmoid(1.702 * x), out=out)


def rotary_embedding(positions, query, key, head_size, table, neox_style, *unused):
    cos, sin = table[positions.flatten()].unsqueeze(1).chunk(2, dim=-1)
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.view(positions.numel(), -1, head_size)[..., : table.shape[-1]]
        x, y = heads.chunk(2, dim=-1) if neox_style else (heads[..., 0::2], heads[..., 1::2])
        turned = x * cos - y * sin, y * cos + x * sin
        x.copy_(turned[0])
        y.copy_(turned[1])


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, k_scale, v_scale, cache_dtype):
    used = (slots >= 0).nonzero().flatten()
    blocks, offsets = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    for new, cache, scale in ((key[used], key_cache, k_scale), (value[used], value_cache, v_scale)):
        if cache_dtype in FP8_TYPES:
            new, cache = (new / scale).to(FP8_TYPES[cache_dtype]).view(torch.uint8), cache.view(torch.uint8)
        cache[blocks, :, offsets] = new


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, sliding_window, **rest
):
    assert rest.get("alibi_slopes") is None and rest.get("s_aux") is None and not rest.get("softcap"), (
        "not written for the rig"
    )
    block_size = key_cache.shape[2]

    def read(cache, cache_scale, row, first, length):
        pages = cache[rest["block_table"][row, first // block_size : -(-length // block_size)].long()]
        if fp8 := FP8_TYPES.get(rest.get("kv_cache_dtype")):
            pages = pages.view(fp8).to(query.dtype) * cache_scale
        return pages.transpose(0, 1).flatten(1, 2)[None, :, first % block_size :][:, :, : length - first]

    for row, (length, begin, end) in enumerate(_spans(seq_lens, query_start_loc)):
        done = length - (end - begin)
        first = max(0, done - sliding_window + 1) if sliding_window > 0 else 0
        distance = torch.arange(done, length)[:, None] - torch.arange(first, length)
        visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
        if sliding_window > 0:
            visible &= distance.abs() < sliding_window
        attended = scaled_dot_product_attention(
            query[begin:end].transpose(0, 1)[None],
            read(key_cache, rest.get("k_scale"), row, first, length),
            read(value_cache, rest.get("v_scale"), row, first, length),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        )
        output[begin:end] = attended[0].transpose(0, 1).reshape(output[begin:end].shape)


def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


def cpu_fused_moe(out, x, gate_and_up, down, bias, down_bias, shares, experts, is_weighted, activation, isa):
    assert bias is None and down_bias is None and not is_weighted and activation == "silu", "not written for the rig"
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(down)):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ gate_and_up[expert].T).chunk(2, dim=-1)
        total[tokens] += (torch.nn.functional.silu(gate) * up) @ down[expert].T * shares[tokens, choices, None]
    out.copy_(total)


def install():
    wrappers = "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    importlib.import_module(wrappers).cpu_attention_with_kv_cache = cpu_attention_with_kv_cache
    for kernel in (
        init_cpu_memory_env,
        get_scheduler_metadata,
        gather_block_table_cpu,
        compute_slot_mapping_cpu,
        compute_slot_mapping_kernel_impl,
        prepare_prefill_inputs_cpu,
        get_prompt_logprobs_token_ids_cpu,
        prepare_pos_seq_lens_cpu,
        combine_sampled_and_draft_tokens_cpu,
        post_update_cpu,
        gumbel_sample_cpu,
        silu_and_mul,
        gelu_tanh_and_mul,
        gelu_quick,
        prepack_moe_weight,
        cpu_fused_moe,
        rotary_embedding,
        cpu_attn_reshape_and_cache,
        *state_kernels.KERNELS,
    ):
        setattr(torch.ops._C, kernel.__name__, kernel)
