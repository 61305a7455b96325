"""Each API's bodies, and the logs and datasets that hold them, as the reader gives them."""

import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from kvoffload.warmup.prefixes import SharedPrefixes
from kvoffload.warmup.prompt import Problem, Skipped
from kvoffload.warmup.reading import MAX_RECORD_LENGTH, read_prompts
from tests.warmup.bodies import BODIES, SCHEMA, chat_body, messages_body, responses_body, text
from tests.warmup.support import prose, write_lines

HI = [{"role": "user", "content": "Hi"}]
TOOLS = chat_body(0)["tools"]
APIS = {"/v1/chat/completions": "chat", "/v1/messages": "messages", "/v1/responses": "responses"}


def one(record):
    (found,) = read_prompts(record)
    return found


def deciding(body):
    return {name: value for name, value in body.items() if not name.startswith("max_")}


@pytest.mark.parametrize("route", BODIES)
def test_a_body_is_kept_whole_for_its_own_route_however_it_is_wrapped(route):
    body = BODIES[route](0) | {"cache_salt": "acme", "model": "sql"}
    wrapped = [{"custom_id": "1", "url": route, "body": body}, {"request": json.dumps(body)}, {"url": route, **body}]
    for record in [body, *wrapped, *[{"custom_id": "1", "params": body}] * (route == "/v1/messages")]:
        prompt = one(record)
        assert (prompt.api, prompt.cache_salt, prompt.model) == (APIS[route], "acme", "sql")
        assert prompt.body() == deciding(BODIES[route](0)) and prompt.examples() == [prompt]


@pytest.mark.parametrize(
    ("record", "api"),
    [
        ({"system": [text("A"), text("B")], "messages": HI}, "messages"),
        ({"tools": [{"name": "f", "input_schema": SCHEMA}], "messages": HI}, "messages"),
        ({"tools": json.dumps([{"name": "f", "input_schema": SCHEMA}]), "messages": json.dumps(HI)}, "messages"),
        ({"tool_choice": {"type": "any"}, "messages": HI}, "messages"),
        ({"stop_sequences": ["."], "messages": HI}, "messages"),
        ({"thinking": {"type": "disabled"}, "system": "A", "max_tokens": 9, "messages": HI}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}]}, "messages"),
        ({"url": "/v1/messages?beta=true", "body": {"messages": HI}}, "messages"),
        ({"instructions": "A", "input": "Hi"}, "responses"),
        ({"input": HI}, "responses"),
        ({"url": "/v1/responses", "body": {"input": "Hi"}}, "responses"),
        ({"system": "A", "messages": HI, "max_tokens": 9}, "chat"),  # which both routes render alike
        ({"url": "/v1/chat/completions", "body": {"messages": HI, "stop_sequences": ["."]}}, "chat"),
        ({"system": [text("A")], "prompt": "Hi"}, "chat"),
        ({"prompt": "Hi", "call_type": "inbound", "url": "https://example.org/messages"}, "completions"),
    ],
)
def test_a_dialect_is_told_by_its_route_or_its_own_fields(record, api):
    assert one(record).api == api


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (messages_body(0) | {"tools": TOOLS}, "mixes an Anthropic Messages body (system blocks) with OpenAI's"),
        ({"url": "/v1/chat/completions", "body": messages_body(0)}, "the route of an OpenAI chat"),
        ({"prompt": "Hi", "tools": messages_body(0)["tools"]}, "input_schema"),
        ({"model": "m", "input": "Hi"}, "Responses body or an embedding"),
        ({"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "toolConfig": {}}, "Bedrock"),
        ({"contents": [{"parts": [{"text": "Hi"}]}]}, "Gemini"),
        ({"call_type": "anthropic_messages", "messages": HI}, "LiteLLM may rewrite"),
        ({"call_type": "acompletion", "messages": [{"role": "user", "content": "redacted-by-litellm"}]}, "redacted"),
        ({"call_type": "acompletion", "messages": HI, "model_parameters": 5}, "model_parameters"),
        ({"call_type": "acompletion", "messages": HI, "spend": 0.1, "proxy_server_request": "{}"}, "spend logs"),
        ({"call_type": "acompletion", "model_parameters": {"text": '{"format": {}}'}}, "no messages"),
        ({"conversations": [{"from": "function_call", "value": "f(1)"}]}, "ShareGPT function_call"),
        ({"conversations": [{"from": "narrator", "value": "Hi"}]}, "message 1 is from none of"),
        ({"turns": [5]}, "MT-bench"),
    ],
)
def test_a_record_that_is_in_doubt_is_refused_by_name(record, cause):
    problem = one(record)
    assert type(problem) is Problem and cause in problem.cause


@pytest.mark.parametrize(
    ("record", "reason", "name"),
    [
        ({"input": "More", "previous_response_id": "r"}, "server_state", "previous_response_id"),
        ({"input": "More", "conversation": "c"}, "server_state", "conversation"),
        ({"prompt": {"id": "p"}}, "server_state", "prompt"),
        ({"input": [{"type": "item_reference", "id": "i"}]}, "server_state", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "server_state", "file_id"),
        (messages_body(0) | {"container": "c"}, "server_state", "container"),
        ({"url": "/v1/embeddings", "body": {"input": "Hi"}}, "other_route", "route"),
        ({"call_type": "aembedding", "messages": "Hi", "model_parameters": {}}, "other_route", "LiteLLM"),
    ],
)
def test_what_cannot_be_sent_again_is_skipped_with_its_reason(record, reason, name):
    skipped = one(record)
    assert isinstance(skipped, Skipped) and skipped.reason == reason and name in skipped.cause


def test_litellms_records_keep_their_tools_and_name_the_servers_model():
    sent = {"messages": HI, "tools": TOOLS, "model": "alias", "extra_body": {"cache_salt": "acme"}}
    call = {"call_type": "acompletion", "model": "hosted_vllm/org/llama"}
    payload = call | {"messages": HI, "model_parameters": {"tools": TOOLS, "thinking": {"budget_tokens": 1}}}
    spent = call | {"spend": 0.1, "messages": "{}", "proxy_server_request": json.dumps(sent)}
    for prompt in map(one, (payload | {"max_tokens": 9}, spent)):
        assert (prompt.api, prompt.model, prompt.body()) == ("chat", "org/llama", {"messages": HI, "tools": TOOLS})
    assert one(spent).cache_salt == "acme"
    assert one({"call_type": "atext_completion", "messages": HI, "model_parameters": {}}).body() == {"prompt": "Hi"}


def test_a_sharegpt_call_and_its_result_become_a_tool_call_and_its_answer():
    said = [("human", "Hi"), ("function_call", '{"name": "f", "arguments": {"id": "A"}}'), ("observation", "[1]")]
    _, call, answer = one({"conversations": [{"from": who, "value": what} for who, what in said]}).messages
    (made,) = call["tool_calls"]
    assert (call["role"], made["function"]) == ("assistant", {"name": "f", "arguments": '{"id": "A"}'})
    assert answer == {"role": "tool", "content": "[1]", "tool_call_id": made["id"]}


def test_alpaca_and_mt_bench_give_the_question_and_not_the_answer(tmp_path):
    (table := tmp_path / "alpaca.csv").write_text("instruction,input,output\nSum up.,The rules.,Short.\n")
    for record in ({"instruction": "Sum up.", "input": "The rules.", "output": "Short."}, table):
        assert one(record).messages == [{"role": "user", "content": "Sum up.\n\nThe rules."}]
    earlier = one({"instruction": "Hi", "input": "", "system": "S", "history": [["Q", "A"]]}).messages
    assert [message["content"] for message in earlier] == ["S", "Q", "A", "Hi"]
    assert one({"question_id": 1, "turns": ["Hi", "Shorter."]}).messages == HI


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def test_parquet_rows_read_as_their_json_does(tmp_path):
    called = [*HI, {"role": "assistant", "content": "", "name": "a"}]
    rows = [{"messages": HI, "tools": json.dumps(TOOLS)}, {"messages": called, "tools": None}]
    found = list(read_prompts(parquet(tmp_path / "a.parquet", rows)))
    assert [prompt.body() for prompt in found] == [{"messages": HI, "tools": TOOLS}, {"messages": called}]
    assert found[1].where.endswith("a.parquet row 2")


def test_parquet_that_cannot_be_read_says_why(tmp_path, monkeypatch):
    other = {"type": "function", "function": {"name": "g", "parameters": {"properties": {"day": {"type": "string"}}}}}
    assert "as JSON text" in one(parquet(tmp_path / "a.parquet", [{"messages": HI, "tools": [*TOOLS, other]}])).cause
    long, short = read_prompts(parquet(tmp_path / "b.parquet", [{"prompt": "x" * MAX_RECORD_LENGTH}, {"prompt": "x"}]))
    assert "16 MiB" in long.cause and short.text == "x"
    data = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "cut.parquet").write_bytes(data[:-20])
    assert "not a whole Parquet file" in one(tmp_path / "cut.parquet").cause
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert "*.parquet" in one("-").cause
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "kvoffload[parquet]" in one(tmp_path / "a.parquet").cause


def logged(rest, start="(APIServer pid=7) DEBUG"):
    return f"{start} 03-04 05:06:07 [entrypoints/request_logger.py:74] {rest}"


def test_vllms_log_gives_the_bodies_of_requests_that_computed_something(tmp_path):
    def body(request_id, fields, **more):
        return logged(f"Request {request_id} JSON body: {json.dumps(fields)}", **more)

    lines = [
        "Loading weights: 100%",
        body("1", chat_body(0) | {"cache_salt": "acme"}),
        logged("Request chatcmpl-1 details: prompt: 'Hi', prompt_token_ids: [1, 2], prompt_embeds shape: None."),
        body("resp_2", {"input": "Hi"}, start="2026-03-04T05:06:07Z stdout F (APIServer pid=7) INFO"),
        body("3", {"input": "Hi"}),
        body("N/A", {"tokens": [1]}),
        body("4", {"prompt": "Hi", "kv_transfer_params": {"kvoffload_warmup": True}}),
        body("5", {"prompt": "Hi there"})[:-4],
    ]
    chat, responses, embedding, cut = read_prompts(write_lines(tmp_path / "vllm.log", lines))
    assert (chat.body(), chat.cache_salt, responses.api) == (deciding(chat_body(0)), "acme", "responses")
    assert embedding.reason == "other_route" and cut.where.endswith(":8") and "--max-log-len" in cut.cause
    assert "no request bodies" in one(write_lines(tmp_path / "quiet.log", [lines[2]])).cause


@pytest.mark.parametrize("body", [messages_body, responses_body])
def test_what_a_log_shares_stays_in_its_dialect(body):
    prefixes = SharedPrefixes()
    for number, start in enumerate("XY"):
        record = body(0, start + prose(60))
        if "system" in record:
            record["system"] = [text(f"x-anthropic-billing-header: {number}"), *record["system"]]
        prefixes.add(one(record))
    *_, longest = prefixes.ranked()
    first, _ = longest.prompt.examples()
    expected = json.dumps(deciding(body(0, "a")), sort_keys=True).replace(
        '"cache_control": {"type": "ephemeral"}, ', ""
    )
    assert longest.requests == 2 and json.dumps(first.body(), sort_keys=True) == expected
