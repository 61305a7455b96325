"""Finds the prefixes that a log's requests share, in one pass and bounded memory, without tokenizing them.

Each request is spelled as bytes such that requests which begin alike are spelled alike, and counted in a radix tree.
Only the prefixes that come out on top are ever tokenized.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from kvoffload.keys.hashing import TOKEN_BYTES, pack_tokens, unpack_tokens
from kvoffload.units import MIB
from kvoffload.warmup.apis import TEXT_PARTS, Message, is_billing_block
from kvoffload.warmup.prompt import Prompt, common_length, is_history

_MEMORY_BYTES = 160 * MIB
_NODE_BYTES = 300
_WORTHWHILE_BYTES = 48  # a shorter branch seldom fills another block
# UTF-8 never holds these bytes.
_PART, _END, _TEXT, _UNIT = b"\xfc", b"\xfd", b"\xfe", b"\xff"
_encode, _decode = msgspec.json.encode, msgspec.json.decode


class Candidate(NamedTuple):
    prompt: Prompt
    requests: int


class _Node:
    __slots__ = ("children", "count", "edge", "where")

    def __init__(self, edge: bytes, count: int, where: str, children: "dict[int, _Node] | None" = None) -> None:
        self.edge, self.count, self.where, self.children = edge, count, where, children


class SharedPrefixes:
    """Counts the prefixes of prompts. When full it forgets the rarest, so counts may fall short but never overstate."""

    def __init__(self, memory_bytes: int = _MEMORY_BYTES) -> None:
        self._root = _Node(b"", 0, "")
        self._limit, self._used = memory_bytes, 0

    def add(self, prompt: Prompt) -> None:
        spelled, node, position = _spell(prompt), self._root, 0
        while position < len(spelled):
            if node.children is None:
                node.children = {}
            first = spelled[position]
            if (child := node.children.get(first)) is None:
                node.children[first] = _Node(spelled[position:], 1, prompt.where)
                self._used += _NODE_BYTES + len(spelled) - position
                break
            if not spelled.startswith(edge := child.edge, position):
                shared = common_length(edge, spelled[position : position + len(edge)])
                child.edge = edge[shared:]
                child = node.children[first] = _Node(edge[:shared], child.count, child.where, {edge[shared]: child})
                self._used += _NODE_BYTES
            child.count += 1
            node, position = child, position + len(child.edge)
        if self._used > self._limit:
            self._forget_rarest()

    def ranked(self) -> Iterator[Candidate]:
        """Yield the shared prefixes: the most shared first, and each after its own prefixes.

        Every block costs the same bytes and saves its tokens once for each request that has it, so this is also the
        order of tokens saved per byte.
        """
        # Each item: the node, the way to it, and the last prefix on that way that was given out.
        heap: list[tuple[int, int, _Node, Any, int, int]] = [(0, 0, self._root, None, 0, 0)]
        order = 0
        while heap:
            _, _, node, above, beyond_given, given_count = heapq.heappop(heap)
            way, beyond_given = (node.edge, above), beyond_given + len(node.edge)
            is_worthwhile = beyond_given >= _WORTHWHILE_BYTES or 2 * node.count > given_count
            if is_worthwhile and (prompt := _read_back(_joined(way), node.where)):
                yield Candidate(prompt, node.count)
                beyond_given, given_count = 0, node.count
            for child in (node.children or {}).values():
                if child.count > 1:
                    heapq.heappush(heap, (-child.count, order := order + 1, child, way, beyond_given, given_count))

    def _forget_rarest(self) -> None:
        bytes_by_count: Counter[int] = Counter()
        for node in self._nodes():
            bytes_by_count[node.count] += _NODE_BYTES + len(node.edge)
        self._used, rarest = bytes_by_count.total(), 0
        for rarest in sorted(bytes_by_count):
            self._used -= bytes_by_count[rarest]
            if self._used <= self._limit // 2:
                break
        for node in self._nodes():
            if node.children:
                node.children = {first: child for first, child in node.children.items() if child.count > rarest} or None

    def _nodes(self) -> Iterator[_Node]:
        stack = [self._root]
        while stack:
            yield (node := stack.pop())
            if node.children:
                stack += node.children.values()


def _joined(way: Any) -> bytes:
    edges = []
    while way:
        edge, way = way
        edges.append(edge)
    return b"".join(reversed(edges))


def _spell(prompt: Prompt) -> bytes:
    kind = "messages" if prompt.messages is not None else "text" if prompt.text is not None else "token_ids"
    pieces = [_encode((kind, prompt.dialect, prompt.model, prompt.cache_salt, prompt.extra_key, prompt.options)), _UNIT]
    if prompt.token_ids is not None:
        return b"".join((*pieces, pack_tokens(prompt.token_ids)))
    if prompt.text is not None:
        pieces.append(prompt.text.encode())
    for message in prompt.messages or ():
        head = message.copy()
        content = head.pop("content", None)
        if isinstance(content, str):
            pieces += (_encode(head), _TEXT, content.encode(), _UNIT)
            continue
        pieces += (_encode({**head, "content": content and []} if "content" in message else head), _UNIT)
        for part in content or ():
            if prompt.dialect == "messages":  # what its clients vary from turn to turn, and no template renders
                if is_billing_block(part):
                    continue
                part = {name: value for name, value in part.items() if name != "cache_control"}
            if part.get("type") in TEXT_PARTS:
                pieces += (_PART, _encode({**part, "text": ""}), _TEXT, part["text"].encode(), _UNIT)
            else:
                pieces += (_PART, _encode(part), _UNIT)
    if not prompt.awaits_turn:
        pieces.append(_END)
    return b"".join(pieces)


def _read_back(spelled: bytes, where: str) -> Prompt | None:
    """Return the prompt that some leading bytes of a spelling stand for, if they get as far as its content."""
    scope, has_scope, rest = spelled.partition(_UNIT)
    if not has_scope:
        return None
    kind, dialect, model, cache_salt, extra_key, options = _decode(scope)
    common: dict[str, Any] = {"where": where, "model": model, "cache_salt": cache_salt, "options": options}
    common |= {"extra_key": extra_key, "dialect": dialect}
    if kind == "token_ids":
        token_ids = unpack_tokens(rest[: len(rest) - len(rest) % TOKEN_BYTES])
        return Prompt(token_ids=token_ids, **common) if token_ids else None
    is_whole = rest.endswith(_END)
    if kind == "text":
        text = rest.removesuffix(_END).decode(errors="ignore")  # it may end inside a character
        return Prompt(text=text, is_cut=not is_whole, **common) if text else None
    *units, last = rest.split(_UNIT)
    if ends_in_text := _TEXT in last:
        units.append(last)
    if not units and "tools" not in options:
        return None
    messages = _messages(units) or [{"role": "user", "content": ""}]
    if is_whole:
        return Prompt(messages=messages, **common)
    if "role" not in messages[-1]:  # a call or its output, which has no text to go on from
        return Prompt(messages=messages, awaits_turn=True, **common)
    awaits_turn = is_history(messages[-1])
    is_cut = ends_in_text or not awaits_turn or not messages[-1].get("content")
    return Prompt(messages=messages, awaits_turn=awaits_turn, is_cut=is_cut, **common)


def _messages(units: list[bytes]) -> list[Message]:
    messages: list[Message] = []
    for unit in units:
        head, has_text, text = unit.removeprefix(_PART).partition(_TEXT)
        item, is_part = _decode(head), unit.startswith(_PART)
        if has_text:
            item["text" if is_part else "content"] = text.decode(errors="ignore")
        (messages[-1]["content"] if is_part else messages).append(item)
    return messages
