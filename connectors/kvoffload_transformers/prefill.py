"""The forward pass over one call's prompt: load what is known before it, and save what is new after it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from kvoffload_transformers.bypass import Bypass
from kvoffload_transformers.exchange import Exchange
from kvoffload_transformers.identity import Identifier
from kvoffload_transformers.inputs import Prompt, after_hit
from kvoffload_transformers.layout import BLOCK_TOKENS, CACHE_ARGUMENTS, states_of, whole_history


class Prefill:
    """Loads and saves the KV of one call's first forward pass. Constructing it raises `Bypass` if that cannot be."""

    def __init__(
        self, identifier: Identifier, exchange: Exchange, prompt: Prompt, inputs: Mapping[str, Any], salt: str | None
    ) -> None:
        self._identifier, self._exchange, self._prompt, self._inputs = identifier, exchange, prompt, inputs
        self._identity = identifier.identify()
        namespace, self._layout = identifier.namespace(self._identity, prompt.length)
        self._cache: Any = next((inputs[name] for name in CACHE_ARGUMENTS if name in inputs), None)
        self._layout.check_cache(self._cache)
        if inputs.get("logits_to_keep", 1) != 1:
            raise Bypass("decoding", "the logits of more than the last token are asked for")
        self._chains = prompt.chains(
            exchange.versions.namespace(namespace, self._identity.traits), self._identity.lora, salt
        )
        exchange.auditing.check(self._chains)
        self._audited: int | None = None  # the block that is computed again
        self._stored: list[int] = []  # of each row, the leading blocks that need no saving
        self._history = ExitStack()
        self.cached_tokens = 0

    def load(self) -> dict[str, Any]:
        """Fills the model's cache, and returns the inputs for what is left of the prompt."""
        present = {chain: self._exchange.present(chain) for chain in set(self._chains)}
        self._stored = [present[chain] for chain in self._chains]
        tokens = 0
        self._history.enter_context(whole_history(self._cache))
        try:
            if wanted := self._prompt.usable_blocks(min(self._stored), BLOCK_TOKENS):
                can_stop_short = self._prompt.usable_blocks(wanted - 1, BLOCK_TOKENS) == wanted - 1
                self._audited = self._exchange.auditing.block_to_audit(wanted, can_stop_short)
            if wanted := wanted if self._audited is None else self._audited:
                rows, loaded = self._exchange.load(self._layout, self._chains, wanted)
                self._stored = [got if got < wanted else had for got, had in zip(loaded, self._stored, strict=True)]
                if tokens := self._prompt.usable_blocks(min(loaded), BLOCK_TOKENS) * BLOCK_TOKENS:
                    self._layout.fill(self._cache, rows[:, :tokens])
            rest = after_hit(self._prompt, self._inputs, tokens)
        except BaseException:
            for layer in self._cache.layers:
                layer.reset()
            self.close()
            raise
        self.cached_tokens = tokens
        return rest

    def save(self, *, wait: bool, is_alone: bool) -> None:
        with self._history:
            if min(self._stored) == len(self._chains[0]) and self._audited is None:
                return
            if self._identity.rope_limit is not None and not is_alone:
                raise Bypass("rope", "another call ran meanwhile, and a long one rewrites this model's RoPE tables")
            states = states_of(self._cache)
            self._layout.check_states(states, len(self._chains), self._prompt.length)
            if self._identifier.identify() != self._identity:
                raise Bypass("weights", "the model changed while it computed the prompt")
            if self._audited is not None:
                for chain, row in {chain: row for row, chain in enumerate(self._chains)}.items():
                    self._exchange.auditing.compare(chain.head(self._audited + 1), self._layout, states, row)
                self._audited = None
                self._exchange.auditing.check(self._chains)
            self._exchange.save(self._layout, self._chains, self._stored, states, wait=wait)

    def close(self) -> None:
        if self._audited is not None:
            self._audited = None
            self._exchange.auditing.skip()
        self._history.close()
