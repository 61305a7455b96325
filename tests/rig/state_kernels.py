"""Plain torch stand-ins for the Mamba, Gated DeltaNet and MLA kernels. See `kernels.py`."""

import itertools

import torch
from torch.nn.functional import normalize, silu, softplus


def _advance(state, x, dt, a, b, c, d):
    """One token of a selective state space, in place. Returns its output."""
    heads = len(state)
    b, c = (tensor.repeat_interleave(heads // len(tensor), 0) for tensor in (b, c))
    dt, a, d = (tensor.reshape(heads, -1)[:, :1] for tensor in (dt, a, d))
    state.mul_((dt * a).exp()[..., None]).add_((dt * x)[..., None] * b[:, None])
    return (state * c[:, None]).sum(-1) + d * x


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, a, b, c, d, gate, starts, chunk_states=None, chunk_starts=None):
    assert gate is None, "not written for the rig"
    chunk_ends = [] if chunk_states is None else chunk_starts.tolist()[1:]
    for state, (begin, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for token in range(begin, end):
            out[token] = _advance(state, x[token], dt[token], a, b[token], c[token], d)
            if token + 1 in chunk_ends:
                chunk_states[chunk_ends.index(token + 1)] = state


def selective_state_update_cpu(states, x, dt, a, b, c, d, gate, bias, use_softplus, slots, targets, null, out, *rest):
    assert gate is None and use_softplus, "not written for the rig"
    for row in range(len(x)):
        state = states[slots[row].item()].clone()
        out[row] = _advance(state, x[row], softplus(dt[row] + bias), a, b[row], c[row], d)
        states[targets[row].item()] = state


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, *rest):
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    return silu((window.float() * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


def export_checkpoints(exporter, batch, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    """Stands in for the Triton kernel that puts the state from the middle of a prefill into a block of its own."""
    width = exporter.state_len or conv_state.shape[-1]
    for row, block in enumerate(batch.state_indices.tolist()):
        if block and (offset := int(batch.checkpoint_offsets[row])):
            end = int(cu_seqlens[row]) + offset
            conv_state[block, :, :width] = raw_qkv[end - width : end].T
            recurrent["recurrent_state"][block] = recurrent["recurrent_checkpoint"][recurrent["recurrent_rows"][row]]


def fused_gdn_gating_cpu(log_rate, a, b, bias):
    return (-log_rate.float().exp() * softplus(a.float() + bias))[None], b.float().sigmoid()[None]


def _delta_rule(state, query, key, value, log_decay, share):
    """One token of a Gated DeltaNet, whose state is [heads, key, value], in place. Returns its output."""
    query, key = (normalize(it.float(), dim=-1).repeat_interleave(len(state) // len(it), 0) for it in (query, key))
    state.mul_(log_decay.exp()[:, None, None])
    error = value - (state * key[..., None]).sum(1)
    state.add_(key[..., None] * (share[:, None] * error)[:, None])
    return (state * query[..., None]).sum(1) / key.shape[-1] ** 0.5


def chunk_gated_delta_rule_cpu(query, key, value, decay, share, states, keep, starts, heads_first, norm, slots, *rest):
    _, checkpoint_offsets, checkpoint_slots = rest
    out = torch.empty_like(value)
    for row, (begin, end) in enumerate(itertools.pairwise(starts.tolist())):
        state = states[int(slots[row])].float().clone()
        for token in range(begin, end):
            out[0, token] = _delta_rule(state, *(it[0, token] for it in (query, key, value, decay, share)))
            if checkpoint_offsets is not None and token + 1 - begin == checkpoint_offsets[row]:
                states[int(checkpoint_slots[row])] = state
        states[int(slots[row])] = state
    return out, states


def fused_sigmoid_gating_delta_rule_update_cpu(log_rate, bias, query, key, value, a, b, states, slots, starts, *rest):
    gates = fused_gdn_gating_cpu(log_rate, a, b, bias)
    out, _ = chunk_gated_delta_rule_cpu(
        query, key, value, *gates, states, True, starts, False, True, slots, 0, None, None
    )
    return out.transpose(0, 1)


def mla_decode_kvcache(out, query, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row].long()].reshape(-1, cache.shape[-1])[:length]
        out[row] = (query[row] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


KERNELS = (
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    causal_conv1d_update_cpu_vec,
    fused_gdn_gating_cpu,
    chunk_gated_delta_rule_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    mla_decode_kvcache,
)
