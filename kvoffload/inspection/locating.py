"""Where a prompt lies in a store, as the pins that would keep it or the roots that a purge would take."""

from collections.abc import Collection, Sequence

from kvoffload.errors import InputError
from kvoffload.inspection.stats import stored_adapters
from kvoffload.keys import Chain
from kvoffload.maintenance.selection import described, namespace_ids
from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.search import Search
from kvoffload.tiers.disk.tables import LiveTables
from kvoffload.tiers.hosts import read_ranks
from kvoffload.tiers.records import Pin
from kvoffload.warmup.chains import Chains, chain_of
from kvoffload.warmup.prompt import Prompt
from kvoffload.warmup.stored import split_hashes


def pins_for(catalog: Catalog, chains: Chains, prompt: Prompt, chosen: Collection[str], label: str) -> list[Pin]:
    """Return a prompt's pins in the `chosen` namespaces, or in each that holds some of it, or in the only one."""
    namespaces = [each for each in catalog.records.namespaces().values() if not chosen or each.id in chosen]
    if not namespaces:
        raise InputError("a pin belongs to a namespace, and no engine has saved into one yet")
    found, refusals = [], []
    for each in namespaces:
        try:
            found += chains.chains(prompt, each)
        except InputError as error:
            refusals.append(error)
    if refusals and (chosen or not found):
        raise refusals[0]
    if not found:
        raise InputError(f"nothing is stored for adapter {chains.adapter(prompt)}: give it as --adapter NAME=DIR")
    if not chosen and len(namespaces) > 1:
        tables, ranks = LiveTables(catalog.read), read_ranks(catalog.layout)
        found = [it for it in found if Search(tables, it, lambda entry: entry.blocks).hit(ranks.get(it.namespace.id))]
        if not found:
            hint = chains.template_hint([prompt])
            raise InputError(f"no namespace holds {prompt.where} yet: choose one with --namespace or --model.{hint}")
    return [Pin.of(chain, label) for chain in [chain for chain in found if chain.hashes] or found]


def is_stored(catalog: Catalog, pin: Pin) -> bool:
    """Whether the store holds all that a pin keeps."""
    chain = Chain(described(catalog, pin.namespace), split_hashes(pin.hashes))
    search = Search(LiveTables(catalog.read), chain, lambda entry: entry.blocks)
    return search.hit(read_ranks(catalog.layout).get(pin.namespace)) == len(chain)


def roots_of(
    catalog: Catalog, chains: Chains, given: Sequence[Prompt], chosen: Sequence[str], salts: Sequence[str]
) -> list[list[str]]:
    """Return each prompt's first block for the base model and for every stored adapter, whichever it names."""
    namespaces = [described(catalog, name) for name in chosen or namespace_ids(catalog)]
    adapters = stored_adapters(catalog)
    roots = []
    for prompt in given:
        found = [
            block_hash.hex()
            for namespace in namespaces
            for encoded in [chains.encode(prompt, namespace)]
            for lora in (None, *adapters[namespace.id])
            for salt in salts or (prompt.cache_salt or "",)
            for block_hash in chain_of(namespace, encoded, lora, salt).hashes[:1]
        ]
        if not found:
            why = "is shorter than one block, so it names nothing stored" if namespaces else "has no namespace to be in"
            raise InputError(f"{prompt.where} {why}")
        roots.append(found)
    return roots
