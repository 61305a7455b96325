import pickle
import subprocess
import sys
from array import array

import numpy as np
import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

import kvoffload as kv
from kvoffload.keys.encoding import field

FIELDS = {"model": "m", "weights": "ab", "block_tokens": 4, "block_shape": (2, 8), "dtype": "bfloat16"}
NS = kv.Namespace(**FIELDS, traits={"rope_theta": 10000.0})
TOKENS = list(range(13))
EMBEDS = np.arange(26, dtype=np.float32).reshape(13, 2)
REQUESTS = {
    "plain": {},
    "lora": {"lora": kv.Lora("foo", "f0")},
    "salt": {"cache_salt": "foo"},
    "media": {"media": [kv.Media("f0", offset=5, length=4)]},
    "embeds": {"prompt_embeds": EMBEDS},
    "lookahead": {"lookahead": 1},
}
GOLDEN = {
    "plain": "2b5e3d61ce0e5edeeb9c8c6ad03f1703b1d060cf675dcb7eda05a6bb529cb21a",
    "lora": "f6987619c3b4336d14227b1d40714e35114ab0a77a5a13a32f900b6e8ac30bf0",
    "salt": "af4bb9275042a271ac23a38d652dded738ea40a953b0375d999f7c425229c312",
    "media": "24cf19cc2ab576ff6b3a9007e06a417c302c9390e587b90c31fbfdd3a62d996a",
    "embeds": "7fba04950123ad8daa274032578ffc4e34b00838c7274076a7940127d92360a1",
    "lookahead": "dcbdbbbebc9c459e2aa68fa008c3c479537e141c3d080619304d8102d1cafa13",
}


@pytest.mark.parametrize("name", REQUESTS)
def test_golden_vectors(name):
    assert NS.chain(TOKENS, **REQUESTS[name]).keys[-1].hex() == "c6a935d64ada670752cce68d8b185d95" + GOLDEN[name]


def test_the_hash_is_the_documented_one():
    parent = blake3(field("key_schema", 2)).digest()
    tags = field("lora", "foo", "f0") + field("mm", "aa", 1, 2) + field("cache_salt", "s")
    expected = blake3(field("parent", parent) + field("tokens", 0, array("I", range(4)).tobytes()) + tags).digest()
    chain = NS.chain(range(4), lora=kv.Lora("foo", "f0"), cache_salt="s", media=[kv.Media("aa", 1, 2)])
    assert chain.hashes == (expected,)


def test_equal_values_under_different_tags_share_no_key():
    tagged = [{}, {"lora": kv.Lora("f0", "f0")}, {"cache_salt": "f0"}, {"media": [kv.Media("f0", 0, 1)]}]
    keys = [key for tags in [*tagged, {"prompt_embeds": ["f0"] * 3}] for key in NS.chain(TOKENS, **tags).keys]
    assert len(set(keys)) == 15


@pytest.mark.parametrize("other", [kv.Media("bb", 5, 4), kv.Media("aa", 6, 4), kv.Media("aa", 5, 3)])
def test_media_changes_keys_from_its_first_block_on(other):
    first, second = (NS.chain(TOKENS, media=[item]).keys for item in (kv.Media("aa", 5, 4), other))
    assert first[0] == second[0] == NS.chain(TOKENS).keys[0]
    assert not set(first[1:]) & set(second[1:])


def test_lookahead_covers_the_next_tokens_and_their_media():
    assert len(NS.chain(range(8), lookahead=1)) == 1
    assert NS.chain([0, 1, 2, 3, 4], lookahead=1).keys != NS.chain([0, 1, 2, 3, 9], lookahead=1).keys
    first, second = (NS.chain(range(5), lookahead=1, media=[kv.Media(name, 4, 1)]).keys for name in ("aa", "bb"))
    assert first != second


def test_embeddings_change_keys_from_the_changed_row_on():
    changed = EMBEDS.copy()
    changed[6, 1] += 1
    first, second = NS.chain(None, prompt_embeds=EMBEDS).keys, NS.chain(None, prompt_embeds=changed).keys
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]


values = st.one_of(st.binary(max_size=2), st.text("a\0", max_size=2), st.integers(-1, 1))
fields = st.lists(st.tuples(st.text("a\0", max_size=2), st.lists(values, max_size=3)), max_size=3)


def decode(data):
    decoded = []
    while data:
        count, data, items = data[0], data[1:], []
        for _ in range(count + 1):
            kind, length = data[:1], int.from_bytes(data[1:9], "little")
            raw, data = data[9 : 9 + length], data[9 + length :]
            items.append(
                {b"b": bytes, b"s": bytes.decode, b"i": lambda r: int.from_bytes(r, "little", signed=True)}[kind](raw)
            )
        decoded.append((items[0], items[1:]))
    return decoded


@given(fields)
def test_fields_can_be_decoded_so_no_two_encode_alike(sequence):
    assert decode(b"".join(field(label, *items) for label, items in sequence)) == sequence


names = st.sampled_from(["a", "aa", "ab"])
requests = st.tuples(
    st.tuples(*[st.integers(0, 1)] * 4),
    st.none() | st.builds(kv.Lora, names, names),
    st.none() | names,
    st.frozensets(st.builds(kv.Media, names, st.integers(0, 1), st.integers(1, 2)), max_size=2),
    st.none() | names,
)


@given(st.sets(requests, min_size=2, max_size=30))
def test_different_requests_never_share_a_key(distinct):
    keys = {
        NS.chain(tokens, lora=lora, cache_salt=salt, media=media, prompt_embeds=[embeds]).keys[0]
        for tokens, lora, salt, media, embeds in distinct
    }
    assert len(keys) == len(distinct)


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "ac"},
        {"block_tokens": 2},
        {"block_shape": (8, 2)},
        {"dtype": "float16"},
        {"traits": {"rope_theta": 10001.0}},
        {"key_schema": 1},
    ],
)
def test_whatever_decides_the_bytes_changes_every_key(change):
    other = kv.Namespace(**{**FIELDS, "traits": NS.traits, **change})
    assert not set(other.chain(TOKENS).keys) & set(NS.chain(TOKENS).keys)


def test_the_label_is_no_part_of_the_key_and_the_namespace_none_of_the_hash():
    renamed = kv.Namespace(**{**FIELDS, "model": "n", "dtype": torch.bfloat16}, traits=NS.traits)
    assert renamed.chain(TOKENS).keys == NS.chain(TOKENS).keys
    assert kv.Namespace(**{**FIELDS, "weights": "ac"}).chain(TOKENS).hashes == NS.chain(TOKENS).hashes
    assert kv.Namespace.from_dict(NS.to_dict()) == NS


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, lambda t: array("q", t), lambda t: list(np.array(t))])
def test_any_sequence_of_ids_gives_the_same_keys(form):
    assert NS.chain(form(TOKENS)).keys == NS.chain(TOKENS).keys


@pytest.mark.parametrize("name", ["plain", "salt", "media", "lookahead"])
def test_a_resumed_chain_equals_one_hashed_whole(name):
    earlier = NS.chain(TOKENS[:9], **REQUESTS[name])
    assert NS.chain(TOKENS, resume=earlier, **REQUESTS[name]) == NS.chain(TOKENS, **REQUESTS[name])


@pytest.mark.parametrize(
    "edit", [{"tokens": [9, *TOKENS]}, {"tokens": TOKENS[:5]}, REQUESTS["media"], {"lookahead": 1}]
)
def test_an_edited_request_never_inherits_hashes(edit):
    request = {"tokens": TOKENS} | edit
    assert NS.chain(**request, resume=NS.chain(TOKENS)) == NS.chain(**request)


def test_a_chain_holds_neither_the_salt_nor_salted_tokens():
    chain = NS.chain(TOKENS, cache_salt="top-secret")
    assert b"top-secret" not in pickle.dumps(chain)
    assert chain.tokens is None


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: NS.chain([1, -5]), "-5 at position 1"),
        (lambda: NS.chain([2**32]), "below 2"),
        (lambda: NS.chain([1.5]), "1.5"),
        (lambda: NS.chain("text"), "not str"),
        (lambda: NS.chain(torch.zeros(1, 4, dtype=torch.long)), "shape"),
        (lambda: NS.chain(TOKENS, lora="foo"), "Lora"),
        (lambda: NS.chain(TOKENS, cache_salt=7), "cache_salt"),
        (lambda: NS.chain(TOKENS, prompt_embeds=EMBEDS[:5]), "prompt_embeds"),
        (lambda: NS.chain(TOKENS, cache_salt="a", resume=NS.chain(TOKENS)), "another request"),
        (lambda: kv.Media("aa", -1, 4), "offset"),
        (lambda: kv.Lora("sql", "/adapters/sql"), "hex digest"),
        (lambda: kv.Namespace(**{**FIELDS, "weights": "/models/llama"}), "hex digest"),
        (lambda: kv.Namespace(**{**FIELDS, "block_tokens": 0}), "block_tokens"),
        (lambda: kv.Namespace(**{**FIELDS, "block_shape": (2, 0)}), "block_shape"),
        (lambda: kv.Namespace(**{**FIELDS, "dtype": "bfloat61"}), "did you mean 'bfloat16'"),
        (lambda: kv.Namespace(**FIELDS, traits={"a": {1: 2}}), "keys of traits.a"),
        (lambda: kv.Namespace(**FIELDS, traits={"a": object()}), "JSON"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(kv.InputError, match=cause):
        call()


def test_keys_and_the_store_work_without_torch(tmp_path):
    script = (
        "import sys, kvoffload as kv\n"
        "chain = kv.Namespace('m', 'ab', 1, (4,), 'uint8').chain([1])\n"
        "with kv.Store(sys.argv[1]) as store:\n"
        "    store.save(chain, b'abcd'); store.flush()\n"
        "    assert store.load(chain, bytearray(4)) == 1\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_an_extra_key_has_a_tag_of_its_own_and_changes_nothing_when_absent():
    namespace, tokens = kv.Namespace("m", "00", 4, (8,), "uint8"), list(range(8))
    plain, keyed = namespace.chain(tokens), namespace.chain(tokens, extra_key="a")
    others = [{"cache_salt": "a"}, {"lora": kv.Lora("a", "00")}, {"extra_key": "b"}]
    others.append({"extra_key": "a", "cache_salt": "a"})
    assert len({chain.hashes[-1] for chain in (plain, keyed, *(namespace.chain(tokens, **it) for it in others))}) == 6
    assert namespace.chain(tokens, extra_key="").hashes == namespace.chain(tokens, resume=keyed).hashes == plain.hashes
    assert (keyed.tenant, keyed.tokens) == (None, None)
