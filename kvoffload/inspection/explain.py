"""How much of a prompt would hit, and why no more. Where the store cannot show the cause, it says so."""

import functools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from kvoffload.errors import InputError
from kvoffload.inspection.differences import differences
from kvoffload.inspection.evidence import QUOTED_TOKENS, Evidence, Reason, absence
from kvoffload.inspection.models import decoder
from kvoffload.inspection.stats import lasting_settings, stored_adapters
from kvoffload.keys import KEY_SCHEMA, Chain, Lora, Namespace
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.live import all_usage
from kvoffload.tiers.tier import RamRuns
from kvoffload.warmup.chains import Chains, chain_of
from kvoffload.warmup.prompt import Encoded, Prompt

if TYPE_CHECKING:
    from kvoffload.inspection.services import RunningService
    from kvoffload.inspection.shared_view import SharedView

_MOST_COMPARED = 8
_MOST_NEIGHBOURS = 3
_MOST_FIELDS = 4


class NamespaceHit(msgspec.Struct):
    """What would hit in the engine of one namespace, and one version of the adapter."""

    namespace: str
    model: str
    adapter: Lora | None
    prompt_tokens: int
    hit_tokens: int
    tiers: dict[str, int]
    reasons: list[Reason]


class Explanation(msgspec.Struct):
    where: str  # the prompt came from
    hit_tokens: int  # the most in any namespace
    outcomes: list[NamespaceHit]
    unchecked: dict[str, str]  # why, by namespace


class Explainer:
    def __init__(
        self,
        catalog: Catalog,
        chains: Chains,
        chosen: Collection[str] = (),
        shared: "SharedView | None" = None,
        services: Sequence["RunningService"] = (),
    ) -> None:
        """Answer for the `chosen` namespaces, or for all, since which one an engine uses cannot be seen from here."""
        self._chains, self._settings = chains, lasting_settings(catalog)
        self._shared, self._services, self._decoder = shared, services, functools.cache(decoder)
        self._evidence = Evidence(catalog, self._settings.ttl, shared.is_purged if shared else None)
        self._namespaces = (shared.namespaces if shared else {}) | catalog.records.namespaces()
        self._adapters = stored_adapters(catalog)
        usage = all_usage(catalog)
        self._salted = {row.namespace for row in usage if row.tenant}
        self._holders: dict[object, list[tuple[int, Namespace]]] = {}  # of the prompt that is being explained
        self._takes_all = not chosen
        self._chosen = sorted(chosen or {*self._namespaces, *(row.namespace for row in usage)})

    def explain(self, prompt: Prompt) -> Explanation:
        outcomes, unchecked, self._holders = [], {}, {}
        others = self._chains.other_models(prompt, self._namespaces.values()) if self._takes_all else []
        for name in self._chosen:
            try:
                if (namespace := self._namespaces.get(name)) is None:
                    raise InputError(f"the file of namespace {name[:12]} is lost, until its engine next saves")
                if namespace in others:
                    raise InputError(f"the server does not serve {namespace.model}; --namespace looks there anyway")
                encoded, loras = self._chains.encode(prompt, namespace), self._chains.loras(prompt, namespace)
            except InputError as error:
                unchecked[name] = str(error)
                continue
            outcomes += [self._outcome(prompt, encoded, namespace, lora) for lora in loras]
            if not loras:
                outcomes.append(self._without_adapter(prompt, encoded, namespace))
        if unchecked and not outcomes:
            raise InputError(f"{prompt.where}: {next(iter(unchecked.values()))}")
        outcomes.sort(key=lambda outcome: -outcome.hit_tokens)
        return Explanation(prompt.where, outcomes[0].hit_tokens if outcomes else 0, outcomes, unchecked)

    def _outcome(self, prompt: Prompt, encoded: Encoded, namespace: Namespace, lora: Lora | None) -> NamespaceHit:
        whole = chain_of(namespace, encoded, lora, prompt.cache_salt)
        chain, size = _asked_for(whole, prompt, encoded), namespace.block_tokens
        hit, ram = self._on_node(chain)
        local = hit
        if self._shared and local < len(chain):
            hit = self._shared.hit(chain, local)
        if refusal := self._refusal(namespace):
            hit, local, reasons = 0, 0, [refusal]
        elif hit == len(chain):
            reasons = [_completeness(chain, len(encoded.tokens), len(chain) < len(whole))]
        else:
            reasons = self._evidence.reasons(chain, encoded.tokens, hit, ram) if hit == local else [absence(hit * size)]
            reasons = self._with_text(reasons, encoded.tokens, namespace, hit * size)
            reasons += self._elsewhere(prompt, encoded, namespace, lora, hit * size)
            if (hint := self._chains.template_hint([prompt])) and any(it.kind == "absent" for it in reasons):
                reasons.append(Reason("default_template", hint.strip()))
        if hit and not lora and prompt.model and not f"/{namespace.model}".rstrip("/").endswith(f"/{prompt.model}"):
            message = f"This takes {prompt.model} for a name of the base model. If it is an adapter, pass --adapter."
            reasons.append(Reason("assumes_base", message))
        in_ram = _from_ram(chain, ram, local, self._evidence.parts(namespace))
        by_tier = {"ram": in_ram, "disk": local - in_ram, "shared": hit - local}
        tiers = {tier: blocks * size for tier, blocks in by_tier.items() if blocks}
        return NamespaceHit(namespace.id, namespace.model, lora, len(encoded.tokens), hit * size, tiers, reasons)

    def _on_node(self, chain: Chain) -> tuple[int, RamRuns]:
        """Return the hit in RAM and on disk, and that RAM's runs. An engine has one service, so the best counts."""
        found = [runs for service in self._services if (runs := service.runs_of(chain))]
        hits = [(self._evidence.hit(chain, it), it) for it in found or [RamRuns([[] for _ in chain.namespace.parts])]]
        parts = self._evidence.parts(chain.namespace)
        return max(hits, key=lambda it: (it[0], _from_ram(chain, it[1], it[0], parts)))

    def _with_text(self, reasons: list[Reason], tokens: list[int], namespace: Namespace, position: int) -> list[Reason]:
        """Quote the prompt around the point where it stops matching, in the first reason that is about that point."""
        at = next((at for at, it in enumerate(reasons) if it.kind in ("diverges", "removed", "absent")), None)
        if at is None or (reasons[at].kind != "diverges" and not position):
            return reasons
        reason = reasons[at]
        first = reason.details.get("first", position)
        stop = max(reason.details.get("last", position + namespace.block_tokens - 1) + 1, first + QUOTED_TOKENS)
        pieces = {"before": tokens[max(0, first - QUOTED_TOKENS) : first], "here": tokens[first:stop]}
        if stored := reason.details.get("stored_tokens"):
            pieces["stored"] = stored
        if (texts := self._texts(pieces, namespace)) is None:
            return reasons
        quoted = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
        message = f"After {quoted['before']}, this prompt has {quoted['here']}"
        if stored:
            message = f"The prompts diverge at token {first:,}. {message} and a stored one has {quoted['stored']}."
        else:
            message = f"{reason.message} {message}."
        return [*reasons[:at], Reason(reason.kind, message, reason.details | texts), *reasons[at + 1 :]]

    def _texts(self, pieces: dict[str, list[int]], namespace: Namespace) -> dict[str, str] | None:
        """Return the text of each run of tokens, or None if neither a server nor the tokenizer is at hand."""
        try:
            if server := self._chains.server:
                texts = {name: server.detokenize(tokens) if tokens else "" for name, tokens in pieces.items()}
                return None if None in texts.values() else {name: text or "" for name, text in texts.items()}
            decode = self._decoder(self._chains.tokenizer or namespace.model)
            return {name: decode(tokens) for name, tokens in pieces.items()}
        except InputError:
            return None

    def _without_adapter(self, prompt: Prompt, encoded: Encoded, namespace: Namespace) -> NamespaceHit:
        name = self._chains.adapter(prompt)
        unseen = ". To look in the shared tier, pass --adapter NAME=DIR." if self._shared else "."
        reasons = [Reason("adapter_absent", f"This disk holds nothing for adapter {name}{unseen}")]
        reasons += self._under_other_adapters(prompt, encoded, namespace, [None, *self._adapters[namespace.id]], 0)
        return NamespaceHit(namespace.id, namespace.model, None, len(encoded.tokens), 0, {}, reasons)

    def _refusal(self, namespace: Namespace) -> Reason | None:
        if self._settings.mode == "off":
            return Reason("mode", "The store's mode is off, so nothing is served.")
        if namespace.key_schema != KEY_SCHEMA:
            return Reason("key_schema", f"Its key schema is {namespace.key_schema}, and only {KEY_SCHEMA} is served.")
        return None

    def _tokens_hit(
        self, prompt: Prompt, encoded: Encoded, namespace: Namespace, lora: Lora | None, salt: str | None
    ) -> int:
        chain = _asked_for(chain_of(namespace, encoded, lora, salt), prompt, encoded)
        return self._on_node(chain)[0] * namespace.block_tokens

    def _elsewhere(
        self, prompt: Prompt, encoded: Encoded, namespace: Namespace, lora: Lora | None, own: int
    ) -> Iterator[Reason]:
        """Yield the adapters, salts and namespaces under which more of the prompt is stored than its `own` hit."""
        tokens_hit = functools.partial(self._tokens_hit, prompt, encoded)
        others = [other for other in (None, *self._adapters[namespace.id]) if other != lora]
        yield from self._under_other_adapters(prompt, encoded, namespace, others, own, lora)
        if prompt.cache_salt and (tokens := tokens_hit(namespace, lora, None)) > own:
            yield Reason("other_salt", f"{tokens:,} tokens are cached without a salt.", {"tokens": tokens})
        elif not prompt.cache_salt and not own and namespace.id in self._salted:
            yield Reason("salts_unchecked", "Tenants may hold it under their salts, which cannot be seen without them.")
        if (asked := (tuple(encoded.tokens), encoded.media, lora)) not in self._holders:
            hits = ((tokens_hit(other, lora, prompt.cache_salt), other) for other in self._namespaces.values())
            self._holders[asked] = sorted((hit for hit in hits if hit[0]), key=lambda hit: -hit[0])
        better = [hit for hit in self._holders[asked] if hit[0] > own and hit[1] != namespace]
        better.sort(key=lambda hit: (hit[1].weights != namespace.weights, hit[1].model != namespace.model))
        neighbours = [(tokens, other, differences(namespace, other)) for tokens, other in better[:_MOST_COMPARED]]
        for tokens, other, fields in sorted(neighbours, key=lambda it: (len(it[2]), -it[0]))[:_MOST_NEIGHBOURS]:
            message = (
                f"{tokens:,} tokens are cached under namespace {other.id[:12]}, which differs in {_listed(fields)}."
            )
            yield Reason("other_namespace", message, {"tokens": tokens, "namespace": other.id, "differences": fields})

    def _under_other_adapters(
        self,
        prompt: Prompt,
        encoded: Encoded,
        namespace: Namespace,
        others: list[Lora | None],
        own: int,
        lora: Lora | None = None,
    ) -> Iterator[Reason]:
        found = [(self._tokens_hit(prompt, encoded, namespace, other, prompt.cache_salt), other) for other in others]
        for tokens, other in sorted(found, key=lambda pair: -pair[0])[:_MOST_NEIGHBOURS]:
            if tokens > own:
                how = "without an adapter" if other is None else f"with adapter {other.name} ({other.digest[:12]})"
                if other and lora and other.name == lora.name:
                    how += ", which has other weights"
                yield Reason(
                    "other_adapter", f"{tokens:,} tokens are cached {how}.", {"tokens": tokens, "adapter": other}
                )


def _asked_for(chain: Chain, prompt: Prompt, encoded: Encoded) -> Chain:
    """Return the blocks that an engine would look up. It never loads the one with the request's last token."""
    if "engine" not in chain.namespace.traits or prompt.awaits_turn or prompt.is_cut:
        return chain
    return chain.head(max(0, len(encoded.tokens) - 1) // chain.namespace.block_tokens)


def _from_ram(chain: Chain, ram: RamRuns, hit: int, parts: Collection[int]) -> int:
    """Return the blocks of a hit for which RAM has all that is read. A checkpoint stands for the blocks before it."""
    if not any(ram.by_part):
        return 0
    starts = {part: chain.first_read(part, hit) for part in parts}
    first = min(starts.values(), default=hit)
    elsewhere = {
        at for part, start in starts.items() for at in range(start, hit) if ram.reach(chain, part, at, hit) == at
    }
    return hit - len(elsewhere) - (first if first in elsewhere else 0)


def _completeness(chain: Chain, prompt_tokens: int, skips_last: bool) -> Reason:
    size = chain.namespace.block_tokens
    if not chain.hashes:
        return Reason(
            "too_short", f"Only whole blocks of {size} tokens are loaded, and the prompt is too short for one."
        )
    if skips_last:
        return Reason("complete", "All that can hit does: the engine always computes the block of the last token.")
    rest = prompt_tokens - len(chain) * size
    return Reason("complete", "Every block hits" + (f"; the last {rest} tokens do not fill one." if rest else "."))


def _listed(fields: dict[str, list[Any]]) -> str:
    names = [name.removeprefix("traits.") for name in fields]
    more = f" and {len(names) - _MOST_FIELDS} more fields" if len(names) > _MOST_FIELDS else ""
    return ", ".join(names[:_MOST_FIELDS]) + more
