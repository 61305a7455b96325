"""Prompt embeddings, alone or mixed with tokens.

In a mixed prompt the engine hashes a zero for the token where an embedding stands, and the tensor's row (zeros, by
convention) where a token stands, but not which is which. So its own cache takes a real token 0 for an embedding of
zeros, and the other way round. Keys end before either.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from kvoffload.keys.media import hash_media


class Embeddings(NamedTuple):
    digests: list[str | None]  # for each block, None if it sees no embedding
    first_doubtful: int | None  # the first position that the engine's own cache may confuse


class EmbedsDigests:
    """Knows whether some request has made every prompt with embeddings doubtful."""

    def __init__(self, hasher: Callable[[Callable[[], Embeddings], int], Future[Embeddings]]) -> None:
        self.all_doubtful = False
        self._hasher = hasher

    def note(self, request: Any, block_tokens: int, lookahead: int) -> Future[Embeddings]:
        embeds, is_token = request.prompt_embeds, getattr(request, "prompt_is_token_ids", None)
        tokens = list(request.all_token_ids[: len(embeds)]) if is_token else []
        zeros = [position for position, token in enumerate(tokens) if token == 0 and is_token and is_token[position]]
        # A token 0 over a row of other values can be taken for that embedding, whatever it is.
        self.all_doubtful = self.all_doubtful or bool(zeros and embeds[zeros].any())
        return self._hasher(lambda: _digest(embeds, is_token, zeros[:1], block_tokens, lookahead), embeds.nbytes)


def _digest(
    embeds: torch.Tensor, is_token: Sequence[bool] | None, zero_tokens: list[int], block_tokens: int, lookahead: int
) -> Embeddings:
    embeds = embeds.cpu()
    mask = list(is_token or [False] * len(embeds))
    is_embedding = ~torch.tensor(mask, dtype=torch.bool)
    zero_rows = (is_embedding & ~embeds.any(dim=1)).nonzero().flatten()[:1].tolist()
    digests: list[str | None] = []
    for start in range(0, len(embeds), block_tokens):
        seen = slice(start, start + block_tokens + lookahead)
        if all(mask[seen]):
            digests.append(None)
        elif any(mask[seen]):
            digests.append(hash_media([bytes(mask[seen]), embeds[seen][is_embedding[seen]]]))
        else:
            digests.append(hash_media(embeds[seen]))
    return Embeddings(digests, min(zero_tokens + zero_rows, default=None))
