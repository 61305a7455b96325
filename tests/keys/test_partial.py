"""A partial block's key covers all that decides its KV, and is never that of a full block."""

import pytest

from kvoffload import InputError, Lora, Media, Namespace
from kvoffload.keys.partial import with_partial_block

NAMESPACE = Namespace("model", "ab" * 16, 8, (4,), "uint8")
HEAD, TAIL = list(range(8)), [1, 2, 3, 4]


def key(head=HEAD, tail=TAIL, media=(), lookahead=0, **request):
    return with_partial_block(NAMESPACE.chain(head, **request), tail, media, lookahead).hashes[-1]


def test_every_difference_gives_another_key():
    keys = [
        key(),
        key(head=HEAD[::-1]),
        key(tail=[1, 2, 3, 5]),
        key(tail=[*TAIL, 0]),
        key(lookahead=1),
        key(cache_salt="tenant"),
        key(lora=Lora("adapter", "cd" * 16)),
        *(key(media=[Media(content * 16, offset, 2)]) for content, offset in (("01", 9), ("02", 9), ("01", 11))),
        NAMESPACE.chain(HEAD + TAIL + [0] * 4).hashes[-1],
    ]
    assert len(set(keys)) == len(keys)
    assert key(media=[Media("01" * 16, 12, 2)]) == key()


@pytest.mark.parametrize(("head", "tail"), [([], TAIL), (HEAD, []), (HEAD, HEAD)])
def test_it_follows_a_full_block_and_is_not_one(head, tail):
    with pytest.raises(InputError, match="from 1 to 7 tokens"):
        key(head, tail)
