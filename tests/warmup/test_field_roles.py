"""A record is read only with all of its text, and `--field` says which field is which."""

import copy
import csv
import io
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvoffload import InputError
from kvoffload.warmup import warm
from kvoffload.warmup.prompt import Problem
from kvoffload.warmup.reading import FieldRoles, read_prompts
from kvoffload.warmup.reading.roles import parse_field_flags
from tests.warmup.support import prose
from tests.warmup.test_dialects import TOOLS, parquet

RULES, ASKED, MORE = "Keep the ledger tidy.", "Who paid in May?", "The ledger has two pages."
SYSTEM, USER = {"role": "system", "content": RULES}, {"role": "user", "content": ASKED}
NOON = 1772625600.0  # 2026-03-04T12:00:00Z


def read(source, *flags):
    return list(read_prompts(source, FieldRoles(parse_field_flags(flags))))


def as_table(record):
    out = io.StringIO()
    cells = [it if isinstance(it, str | None) else json.dumps(it) for it in record.values()]
    csv.writer(out).writerows([record, cells])
    return out.getvalue()


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def saved(request, tmp_path):
    def save(record):
        path = tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            return parquet(path, [{name: json.dumps(it) if name == "tools" else it for name, it in record.items()}])
        path.write_text(as_table(record) if request.param == "csv" else json.dumps(record))
        return path

    return save


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": "a.1", "system_prompt": RULES, "question": ASKED, "response": "Nobody did."}, "its question would"),
        ({"system": RULES, "input": ASKED}, "--field input=user"),
        ({"system": RULES, "user": "Hi"}, "--field user=user"),
        ({"system": RULES, "frage": "为什么"}, "its frage would"),
        ({"system": RULES, "answer": "Yes"}, "its answer would"),
        ({"system": RULES, "prompt": None}, "its prompt is empty"),
        ({"system": RULES, "prompt": ""}, "its prompt is empty"),
        ({"system": RULES, "frage": None}, "its frage is empty"),
        ({"prompt": "Translate:", "input": "cat"}, "its input would"),
        ({"prompt": ASKED, "passage": MORE, "options": ["All of them", "None"]}, "its passage, options would"),
        ({"prompt": ASKED, "text": MORE}, "its text would"),
        ({"prompt": ASKED, "history": [["Hi", "Hello"]]}, "its history would"),
        ({"prompt": ASKED, "tools": TOOLS}, "its tools would"),
        ({"prompt": ASKED, "prompt_text": MORE}, "two "),
        ({"instruction": ASKED, "input": "May", "context": MORE}, "its context would"),
        ({"messages": [SYSTEM], "question": ASKED}, "its question would"),
        ({"messages": [SYSTEM, USER], "system": MORE}, "its system would"),
        ({"messages": [USER], "instructions": RULES}, "its instructions would"),
        ({"messages": [USER, {"role": "assistant", "text": MORE}]}, "message 2 has its text in text"),
        ({"messages": [{"role": "user", "content": [{"text": ASKED}]}]}, "text and no type"),
        ({"text": '{"format": {"type": "text"}}', "input": [USER]}, "its input would"),
    ],
)
def test_text_that_would_be_lost_is_refused_by_name(saved, record, cause):
    (problem,) = read(saved(record))
    assert isinstance(problem, Problem) and cause in problem.cause
    assert not any(text in problem.cause for text in (RULES, ASKED, MORE))


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"system": RULES, "name": "Book keeper", "max_tokens": 9, "tools": None}, [SYSTEM]),
        ({"system": RULES, "messages": [SYSTEM], "prompt": None}, [SYSTEM]),
        ({"system": RULES, "prompt": ASKED, "expected_answer": MORE, "region": "eu-1", "took": "1.5"}, [SYSTEM, USER]),
        ({"prompt": ASKED, "messages": [USER], "stop": ["The end"], "sent_at": "4 March"}, [USER]),
        ({"url": "/v1/chat/completions", "messages": [USER], "context": MORE}, [USER]),  # which the server ignores
    ],
)
def test_what_is_no_part_of_a_prompt_needs_no_flag(saved, record, messages):
    assert [prompt.messages for prompt in read(saved(record))] == [messages]


def test_the_text_of_a_log_around_a_request_is_not_the_requests():
    assert read({"message": "request served", "request": {"messages": [USER]}})[0].messages == [USER]
    assert "its passage would" in read({"request": {"prompt": ASKED, "passage": MORE}})[0].cause
    several = {"url": "/v1/completions", "note": MORE, "body": {"prompt": ["a", "b"], "vendor": MORE}}
    assert [prompt.text for prompt in read(several)] == ["a", "b"]
    assert [prompt.messages for prompt in read({"system": RULES, "prompts": [ASKED]})] == [[SYSTEM, USER]]


@pytest.mark.parametrize(
    ("record", "flags", "body"),
    [
        ({"System Prompt": RULES, "Question": ASKED}, ["question=user"], {"messages": [SYSTEM, USER]}),
        ({"a": ASKED, "b": RULES, "c": MORE}, ["a=user", "b=system", "*=ignore"], {"messages": [SYSTEM, USER]}),
        ({"q": "B", "doc": "A"}, ["doc=user", "q=user"], {"messages": [{"role": "user", "content": "A\n\nB"}]}),
        ({"q": ASKED, "doc": None}, ["doc=user", "q=user"], {"messages": [USER]}),
        ({"q": ASKED, "before": [SYSTEM]}, ["q=user", "before=messages"], {"messages": [SYSTEM, USER]}),
        ({"prompt": RULES, "input": ASKED}, ["prompt=system", "input=user"], {"messages": [SYSTEM, USER]}),
        ({"prompt": ASKED, "tools": TOOLS}, ["prompt=user"], {"messages": [USER], "tools": TOOLS}),
        ({"prompt": MORE, "prompt_text": ASKED}, ["prompt=ignore"], {"prompt": ASKED}),
        ({"system": RULES, "prompt": None}, ["prompt=ignore"], {"messages": [SYSTEM]}),
        ({"call": {"q": ASKED, "why": MORE}}, ["call.q=prompt", "call=ignore"], {"prompt": ASKED}),
        ({"payload": {"messages": [USER]}, "line": MORE}, ["payload=request"], {"messages": [USER]}),
    ],
)
def test_a_flag_says_which_field_is_which(saved, record, flags, body):
    assert [prompt.body() for prompt in read(saved(record), *flags)] == [body]


def test_a_flag_that_does_not_fit_a_record_refuses_it():
    record = {"prompt": ASKED, "q": "", "call": {"q": ASKED, "why": MORE}, "when": "noon"}
    untouched = copy.deepcopy(record)
    for flag, cause in {
        "q=user": "its q is empty",
        "call=user": "call.KEY",
        "call.q=prompt": "--field prompt=ignore",
        "call.q=system": "its call would",
        "when=time": "ISO 8601",
        "tennant=cache_salt": "no field tennant",
    }.items():
        assert cause in read(record, flag)[0].cause
    assert record == untouched


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["question"], "NAME=ROLE"),
        (["user=question"], "one of system, user"),
        (["=user"], "names no field"),
        (["q=user", "q=system"], "two roles"),
        (["a=model", "b=model"], "both a and b"),
    ],
)
def test_a_bad_flag_says_why(flags, cause):
    with pytest.raises(InputError, match=cause):
        read([], *flags)


def test_a_table_without_a_name_is_not_taken_for_one_text(monkeypatch):
    def piped(record, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(as_table(record).encode())))
        return read("-", *flags)

    assert "its question would" in piped({"system": RULES, "question": ASKED})[0].cause
    assert piped({"question": ASKED}, "question=user")[0].messages == [USER]
    assert "its column_3 would" in piped({"": "0", "prompt": ASKED, " ": MORE})[0].cause


def test_the_salt_the_time_and_the_switch_of_any_record(saved):
    record = {"prompt": ASKED, "meta": {"tenant": "acme"}, "kv_transfer_params": {"kvoffload": "off"}}
    for time in ("2026-03-04T13:00:00+01:00", NOON, int(NOON * 1000), str(int(NOON) * 10**9)):
        (prompt,) = read(saved(record | {"timestamp": time}), "meta.tenant=cache_salt")
        assert (prompt.cache_salt, prompt.sent_at, prompt.may_save, prompt.salt_is_known) == (
            "acme",
            NOON,
            False,
            False,
        )
    record = {"prompt": ASKED, "tenant": None, "time": 250, "extra_body": {"custom_params": {"kvoffload": "on"}}}
    (prompt,) = read(saved(record), "tenant=cache_salt")
    assert (prompt.cache_salt, prompt.sent_at, prompt.may_save) == (None, None, True)
    assert read(saved(record), "time=milliseconds")[0].sent_at == 0.25


TEXT_FIELDS = (
    *("system", "system_prompt", "prompt", "text", "question", "input", "context", "instruction", "instructions"),
    *("messages", "conversations", "turns", "prompts", "user", "body", "passage"),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TEXT_FIELDS), min_size=1, max_size=4, unique=True))
def test_every_text_of_a_record_is_in_its_prompt_or_the_record_is_refused(names):
    texts = {name: f"The words under <{name}>." for name in names}
    shapes = {"messages": lambda it: [{"role": "user", "content": it}], "turns": lambda it: [it]}
    shapes |= {"conversations": lambda it: [{"from": "human", "value": it}], "prompts": shapes["turns"]}
    (found,) = read({name: shapes.get(name, str)(text) for name, text in texts.items()})
    assert isinstance(found, Problem) or all(text in json.dumps(found.body()) for text in texts.values())


def test_warm_computes_the_users_turn_too(server, store, tmp_path):
    (table := tmp_path / "a.csv").write_text(as_table({"system": prose(40), "question": prose(60, 1)}))
    refused = warm(table, server=server.url, store=store)
    assert (refused.warmed, refused.failed) == (0, 1)
    assert warm(table, fields={"question": "user"}, server=server.url, store=store).warmed == 1
    messages = [{"role": "system", "content": prose(40)}, {"role": "user", "content": prose(60, 1)}]
    assert warm({"messages": messages}, server=server.url, store=store).cached == 1
