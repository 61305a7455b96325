"""Plain torch stand-ins for the Mamba and MLA kernels. See `kernels.py`."""

import itertools

import torch
from torch.nn.functional import silu, softplus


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
    return silu((window * weight).sum(-1) + bias)


def mla_decode_kvcache(out, query, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row].long()].reshape(-1, cache.shape[-1])[:length]
        out[row] = (query[row] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


KERNELS = (mamba_chunk_scan_fwd_cpu, selective_state_update_cpu, causal_conv1d_update_cpu_vec, mla_decode_kvcache)
