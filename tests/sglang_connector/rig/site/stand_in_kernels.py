"""Plain torch for the kernels that SGLang's wheel lacks on the CPU."""

import functools

import torch
from torch.nn import functional


def convolve(x, state, weight, bias):
    """`x` is [channels, tokens]. `state` holds the inputs before it, and is brought up to date."""
    padded = torch.cat([state.to(x.dtype), x], dim=1)
    state.copy_(padded[:, -state.shape[1] :])
    return functional.silu(functional.conv1d(padded[None], weight[:, None], bias, groups=len(weight))[0])


def causal_conv1d_fn(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    pieces, edges = [], query_start_loc.tolist()
    for number, slot in enumerate(cache_indices.tolist()):
        if has_initial_state is None or not has_initial_state[number]:
            conv_states[slot].zero_()
        pieces.append(convolve(x[:, edges[number] : edges[number + 1]], conv_states[slot], weight, bias))
    return torch.cat(pieces, dim=1).T.contiguous().T


def causal_conv1d_update(x, states, weight, bias, activation, *, conv_state_indices):
    rows = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack([convolve(row[:, None], states[slot], weight, bias)[:, 0] for row, slot in rows])


def advance(state, x, dt, a, b, c, d):
    """One token of the recurrence. `state` is [heads, head size, state size], and `dt`, `a` and `d` are by head."""
    b, c = (it.repeat_interleave(len(x) // len(it), dim=0)[:, None] for it in (b, c))
    state = state * torch.exp(dt * a)[:, None, None] + (dt[:, None] * x)[..., None] * b
    return state, (state * c).sum(-1) + d[:, None] * x


def mamba_chunk_scan_combined(x, dt, a, b, c, *, chunk_size, cu_seqlens, initial_states, out, **given):
    """Return the states before each chunk of the whole batch, at each sequence's end, and at the tracked places."""
    dt, edges = functional.softplus(dt[0] + given["dt_bias"]), cu_seqlens.tolist()
    tracked = [] if given["track_end_locs"] is None else given["track_end_locs"].tolist()
    empty = x.new_zeros(*x.shape[2:], b.shape[-1])
    before, last = {}, []
    for number in range(len(edges) - 1):
        state = empty if initial_states is None else initial_states[number]
        for at in range(edges[number], edges[number + 1]):
            if at % chunk_size == 0 or at in tracked:
                before[at] = state
            state, out[0, at] = advance(state, x[0, at], dt[at], a, b[0, at], c[0, at], given["D"])
        last.append(state)
    chunks = torch.stack([before[at] for at in range(0, edges[-1], chunk_size)])
    return chunks[None], torch.stack(last), torch.stack([before[at] for at in tracked])[None] if tracked else None


def selective_state_update(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_):
    dt = functional.softplus(dt + dt_bias)[..., 0]
    for row, slot in enumerate(state_batch_indices.tolist()):
        states[slot], out[row] = advance(states[slot], x[row], dt[row], a[:, 0, 0], b[row], c[row], d[:, 0])


def track_mamba_states_if_needed(conv_states, ssm_states, sources, mask, targets, *_, **__):
    for states in (conv_states, ssm_states):
        states[targets[mask].long()] = states[sources[mask].long()]


def attend(backend, query, output, keys, values, slots_of, requests, lengths, prefixes, *_, **given):
    """SGLang's own computes attention for the cached tokens too, which would make every hit seem slow.

    It also reads a sliding window's pool at the indices of the full one, which holds only while the two fill alike.
    """
    first, window = 0, given.get("sliding_window_size")
    for request, length, prefix in zip(requests.tolist(), lengths.tolist(), prefixes.tolist(), strict=True):
        slots, new = slots_of[request, :length], slice(first, first + length - prefix)
        if window and hasattr(pool := backend.token_to_kv_pool, "swa_kv_pool"):
            slots = pool.translate_loc_from_full_to_swa(slots)
        behind = torch.arange(prefix, length)[:, None] - torch.arange(length)
        is_seen = (behind >= 0) & (behind <= (length if window in (None, -1) else window))
        tensors = (it.to(query.dtype).transpose(0, 1)[None] for it in (query[new], keys[slots], values[slots]))
        attended = functional.scaled_dot_product_attention(
            *tensors, attn_mask=is_seen, scale=given["scaling"], enable_gqa=given["enable_gqa"]
        )
        output[new], first = attended[0].transpose(0, 1), new.stop
    return output


def attend_in_decode(backend, query, output, keys, values, slots_of, requests, lengths, *_, **given):
    return attend(backend, query, output, keys, values, slots_of, requests, lengths, lengths - 1, **given)


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """For HiCache, whose host pool has K and V as [page, layer, token, ...]."""
    pages = dst_indices[::page_size] // page_size
    for number, layer in enumerate(src_ptrs):
        half, at = divmod(number, len(src_ptrs) // 2)
        dst_ptrs[half][pages, at] = layer[src_indices].unflatten(0, (-1, page_size))


def transfer_kv_per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[src_indices[::page_size] // page_size, layer_id].flatten(0, 1)


def unpinned(make):
    @functools.wraps(make)
    def make_unpinned(*args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    return make_unpinned


def install():
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention import hybrid_linear_attn_backend, torch_native_backend
    from sglang.srt.layers.attention.mamba import mamba
    from sglang.srt.mem_cache.pool_host import common, mha
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    # Those of other linear-attention layers, which are looked up at import and never called.
    for name in ("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"):
        setattr(torch.ops.sgl_kernel, name, None)
    for kernel in (causal_conv1d_fn, causal_conv1d_update, mamba_chunk_scan_combined, selective_state_update):
        setattr(mamba, kernel.__name__, kernel)
    mamba.causal_conv1d_fn_triton, mamba.causal_conv1d_update_triton = causal_conv1d_fn, causal_conv1d_update
    hybrid_linear_attn_backend.track_mamba_states_if_needed = track_mamba_states_if_needed
    torch_native_backend.TorchNativeAttnBackend._run_sdpa_forward_extend = attend
    torch_native_backend.TorchNativeAttnBackend._run_sdpa_forward_decode = attend_in_decode
    mla.AttentionBackendRegistry.register("torch_native", mla._dispatch_mla_subtype)  # it attends only to latents
    for kernel in (transfer_kv_all_layer_direct_lf_pf, transfer_kv_per_layer_direct_pf_lf):
        setattr(mha, kernel.__name__, kernel)
    common._cuda_host_register = lambda *args, **kwargs: None
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True  # as these kernels do
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
