import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kvoffload import InputError
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading import MAX_RECORD_LENGTH, json_forms, read_prompts, require_prompts

TEXTS = ['  Dear "you", née; a\tb\n\nend ', "日本語\u2028と \\ [{ 😀", "007"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"z": 1, "a": 2}}}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_prompts(path))

    return read


def lines(*records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def table(delimiter=",", end="\n", headings=("prompt", "cache_salt"), texts=TEXTS):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\r\n")
    for row in [headings, *([text, "acme"] for text in texts)]:
        writer.writerow(row)
        out.seek(out.tell() - 2)
        out.truncate()
        out.write(end)
    return out.getvalue()


def outline(items):
    return [f"{item.where.rpartition('/')[2]}!" if isinstance(item, Problem) else item.text for item in items]


RECORDS = [{"prompt": text, "cache_salt": "acme"} for text in TEXTS]
FORMS = {
    "a.jsonl": lines(*RECORDS),
    "crlf.jsonl": lines(*RECORDS, end="\r\n"),
    "cr.jsonl": lines(*RECORDS, end="\r"),
    "blank.jsonl": "\n \n" + lines(*RECORDS, end="\n\n"),
    "joined.jsonl": lines(*RECORDS, end="\n\ufeff"),
    "case.jsonl": lines(*({"Prompt": text, "Cache-Salt": "acme", "latency": float("nan")} for text in TEXTS)),
    "batch.jsonl": lines(*({"custom_id": "1", "url": "/v1/completions", "body": record} for record in RECORDS)),
    "lines.json": lines(*RECORDS),
    "requests.log": lines(*RECORDS),
    "lines.txt": lines(*RECORDS),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "row-each.json": "[\n" + lines(*RECORDS, end=",\n")[:-2] + "\n]",
    "jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "wrapped.json": json.dumps({"prompts": TEXTS, "cache_salt": "acme"}, indent=1),
    "several.json": json.dumps({"prompt": TEXTS, "extra_body": {"cache_salt": "acme"}}),
    "remarks.jsonl": '# "exported" [by hand]\n```json\n' + lines(*RECORDS, end="\n  // next\n") + "```\n",
    "remarks.json": '// "exported [by hand\n```json\n' + json.dumps(RECORDS, indent=2) + "\n```\n",
    "fenced.tsv": "```\n" + table("\t") + "```\n",
    "a.csv": table(),
    "crlf.csv": table(end="\r\n"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "blank.csv": "\n,\n" + table(end="\n\n") + ",,\n",
    "case.csv": table(headings=(" PROMPT ", "Cache Salt")),
    "title.csv": "Prompt\n\n" + table(),
    "joined.csv": table(texts=TEXTS[:1]) + table(texts=TEXTS[1:]),
    "a.tsv": "Prompts, exported\t\n" + table("\t"),
    "excel.txt": table("\t", "\r\n"),
    "nameless": table(";"),
}
PACKINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-32")),
    "zstd": lambda text: (
        zstandard.compress(text[:9].encode("utf-16")) + zstandard.compress(text[9:].encode("utf-16-le"))
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(read, name):
    for packing, pack in PACKINGS.items():
        found = read(name + {"gzip": ".1.gz", "zstd": ".zst"}.get(packing, ""), pack(FORMS[name]))
        assert outline(found) == TEXTS, packing
        assert {prompt.cache_salt for prompt in found} == {"acme"}


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "indented.json", "jq.json", "title.csv", "a.tsv"])
def test_standard_input_is_recognised_by_its_content(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(FORMS[name].encode()))))
    assert outline(read_prompts("-")) == TEXTS


@settings(max_examples=30)
@given(st.lists(st.text(min_size=1).filter(lambda text: text.strip() and "\0" not in text), min_size=1, max_size=4))
def test_text_is_never_altered(tmp_path_factory, texts):
    folder = tmp_path_factory.getbasetemp()
    records = [{"prompt": text} for text in texts]
    forms = {"t.jsonl": lines(*records), "t.json": json.dumps(records, indent=1), "t.csv": table(texts=texts)}
    for name, content in forms.items():
        (folder / name).write_bytes(content.encode())
        assert outline(read_prompts(folder / name)) == texts


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_an_array_reads_the_same_wherever_a_chunk_ends(read, monkeypatch, chunk):
    monkeypatch.setattr(json_forms, "MIB", chunk)
    monkeypatch.setattr(json_forms, "_LOOKAHEAD", 2)
    texts = [*TEXTS, "\\\\", '\\"', "],", "a\n# b // c ```"]
    found = read("a.json", json.dumps([{"prompt": text} for text in texts], indent=1))
    assert outline(found) == texts
    assert [prompt.where.rpartition(":")[2] for prompt in found[:2]] == ["2 item 1", "5 item 2"]


@pytest.mark.parametrize(
    ("written", "token_ids"), [([7.0, 8], [7, 8]), (["7", "8"], [7, 8]), ([7.5], None), ([True], None), (["x"], None)]
)
def test_token_ids_as_data_frames_write_them(read, written, token_ids):
    (found,) = read("a.jsonl", lines({"prompt_token_ids": written}))
    assert found.token_ids == token_ids if token_ids else "whole numbers" in found.cause


def test_requests_keep_what_decides_their_tokens_and_nothing_else(read):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    chat, tokens, pictured = read(
        "a.jsonl",
        lines(
            {"messages": CHAT, "tools": [TOOL], "model": "sql", "max_tokens": 900, "stream": True},
            {"prompt": "ignored", "prompt_token_ids": [1, 2], "lora": "sql"},
            {"messages": image},
        ),
    )
    assert json.dumps(chat.body()) == json.dumps({"messages": CHAT, "tools": [TOOL]})
    assert (chat.model, chat.examples(), chat.has_media) == ("sql", [chat], False)
    assert (tokens.body(), tokens.adapter) == ({"prompt": [1, 2]}, "sql")
    assert pictured.has_media


@pytest.mark.parametrize("indent", [None, 1])
def test_a_bare_list_of_messages_or_ids_is_one_prompt(read, indent):
    assert [prompt.messages for prompt in read("a.json", json.dumps(CHAT, indent=indent))] == [CHAT]
    assert [prompt.token_ids for prompt in read("ids", json.dumps([5, 6, 7], indent=indent))] == [[5, 6, 7]]


def test_sharegpt_and_a_lone_system_prompt_await_a_turn(read):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
    record = {"system": "Be brief.", "conversations": turns, "tools": json.dumps([TOOL["function"]])}
    shared, lone = read("a.json", json.dumps([record, {"messages": CHAT[:1]}]))
    assert shared.body() == {"messages": [*CHAT, {"role": "assistant", "content": "Yes?"}], "tools": [TOOL]}
    for prompt in (shared, lone):
        first, second = (example.messages for example in prompt.examples())
        assert first[:-1] == second[:-1] == prompt.messages
        assert first[-1]["role"] == "user" and first[-1] != second[-1]


def test_a_table_may_hold_chats_and_a_lone_column_is_not_split(read):
    (chat,) = read("a.csv", "System Prompt,Prompt,Model\nBe brief.,Hi, sql\n")
    assert (chat.messages, chat.model) == (CHAT, "sql")
    (spaced,) = read("spaced.csv", 'id, prompt, salt\n1, " a, b", acme\n')
    assert (spaced.text, spaced.cache_salt) == (" a, b", "acme")
    assert outline(read("b.csv", 'prompt\none, two; three\n"a\nb"\n')) == ["one, two; three", "a\nb"]


@pytest.mark.parametrize(
    "text", ["System:\nBe brief.\n", "# Prompt\n\nprompt, please", '[INST] {"a": 1}', '{"a": 1}\n']
)
def test_a_text_file_is_one_prompt_as_it_stands(read, text):
    assert outline(read("a.txt", text.encode("utf-8-sig"))) == [text]


def test_line_ends_inside_a_prompt_are_kept_and_named(read, caplog):
    assert outline(read("a.txt", "a\r\nb\r\n")) == ["a\r\nb\r\n"]
    assert "CRLF" in caplog.text


def test_a_mounted_folder_gives_each_file_once(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/b.txt").write_text("b")
    (tmp_path / "b.txt").symlink_to("..data/b.txt")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.jsonl").write_text(lines({"prompt": "x"}))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "c.png").write_bytes(b"\x89PNG\0\0\0\x01\x02" * 9)
    assert outline(read_prompts(tmp_path)) == ["x", "b", "c.png!"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b"Requests of Monday", "not JSON"),
        (b"[INFO] started", "not JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800 x"}', "UTF-8"),
        (b'{"question": "x"}', "only question"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": 5}', "must be text"),
        (b'{"prompt_token_ids": [1, -2]}', "position 1"),
        (b'{"prompt_token_ids": [1, true]}', "whole numbers"),
        (b'{"messages": [{"content": "x"}]}', "no role"),
        (b'{"messages": [{"role": "user", "content": 5}]}', "content of message 1"),
        (b'{"prompt": "x", "cache_salt": 31337}', "cache_salt must be text"),
        (b'{"prompt": "x", "prompt_embeds": "AAAA"}', "prompt_embeds"),
        (b'{"url": "/v1/embeddings", "body": {"input": "x"}}', "/v1/completions"),
        *((b'{"prompt": ' + b"[" * depth + b"]" * depth + b"}", "nested") for depth in (50, 5000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_by_number_and_costs_only_itself(read, line, cause):
    good = b'{"prompt": "good"}\n'
    found = read("a.jsonl", line + b"\n" + good + b"\n" + line + b"\r\n" + good)
    assert outline(found) == ["a.jsonl:1!", "good", "a.jsonl:4!", "good"]
    assert cause in found[0].cause and "31337" not in found[0].cause


def test_bad_rows_and_elements_are_reported_by_line(read):
    found = read("a.csv", b'Title\nprompt,model\n"a\nb",m\nx,y,z\ncaf\xe9,m\n,m\n"q"r,m\nlast,m\n')
    assert outline(found) == ["a\nb", "a.csv:5!", "a.csv:6!", "a.csv:7!", "a.csv:8!", "last"]
    found = read("a.json", '[\n {"prompt": "a"},\n {"prompt": oops},\n "b",\n')
    assert outline(found) == ["a", "a.json:3 item 2!"] and "rest of the file is not read" in found[1].cause
    found = read("a.json", b'[\n {"prompt": "a", "took": NaN},\n {"prompt": "caf\xe9"},\n "b",\n')
    assert outline(found) == ["a", "a.json:3 item 2!", "b", "a.json!"]
    assert "cut short" in read("a.json", '[\n {"prompt": "a"},\n {"prompt": "b')[1].cause


@pytest.mark.parametrize(
    ("name", "before", "after", "where"),
    [
        ("a.jsonl", '{"prompt": "', '"}\r\n{"prompt": "good"}', "a.jsonl.gz:1!"),
        ("a.json", '[{"prompt": "', '"}, "good"]', "a.json.gz:1 item 1!"),
        ("a.csv", "prompt\n", "\ngood", "a.csv.gz:2!"),
    ],
)
@pytest.mark.slow
def test_an_overlong_line_is_refused_without_being_held(read, name, before, after, where):
    content = (
        gzip.compress(before.encode()) + gzip.compress(b"x" * MAX_RECORD_LENGTH) * 8 + gzip.compress(after.encode())
    )
    tracemalloc.start()
    found = read(f"{name}.gz", content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outline(found) == ([where] if name == "a.json" else [where, "good"]) and "16 MiB" in found[0].cause
    assert peak < 4 * MAX_RECORD_LENGTH


def test_what_pzstd_writes_is_read(read):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"
    assert outline(read("a.jsonl", skippable + zstandard.compress(lines(*RECORDS).encode()))) == TEXTS


@pytest.mark.parametrize("suffix", [".zst", ".gz"])
def test_a_file_that_was_unpacked_and_kept_its_name_is_read(read, suffix):
    assert outline(read(f"a.jsonl{suffix}", lines(*RECORDS).encode())) == TEXTS


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, lzma.compress])
def test_a_compressed_file_that_is_cut_short_gives_what_it_has(read, compress):
    packed = compress(lines(*({"prompt": f"{number**5}"} for number in range(20000))).encode())
    *prompts, problem = read("a.jsonl.gz", packed[: len(packed) // 2])
    assert len(prompts) > 3000 and outline(prompts) == [f"{number**5}" for number in range(len(prompts))]
    assert "cut short" in problem.cause


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\nx,y\n", "column named prompt"),
        ("a.csv", "prompt,Prompt\nx,y\n", "two columns"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0\0\0!\0\xa4\x9b", "Excel"),
        ("a.jsonl", "\n", "no prompts"),
        ("a.txt", b"caf\xe9", "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, cause):
    (problem,) = read(name, content)
    assert cause in problem.cause


def test_a_missing_file_and_a_strict_read_raise(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        read_prompts([tmp_path / "absent"])
    with pytest.raises(InputError, match="prompt 2: its prompt is empty"):
        require_prompts([{"prompt": "x"}, {"prompt": ""}])
    assert "acme" not in repr(require_prompts({"prompt": "x", "cache_salt": "acme"}))
