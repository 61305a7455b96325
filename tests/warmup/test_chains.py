"""Keys that are worked out with no engine must be those under which a real one stored the same request."""

from unittest import mock

import pytest

import kvoffload as kv
from kvoffload.warmup.chains import Chains
from kvoffload.warmup.reading import require_prompts
from tests.rig import BLOCK, Server, random_tokens, run_forked, tiny_adapter, tiny_model
from tests.tiers import kit
from tests.tiers.kit import catalog_of
from tests.warmup.support import chat, pictured, prose, request

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
# It shows tools, and what the server fills into them, and tool calls, whose arguments the server parses.
TEMPLATE = (
    "{{ (tools or none) | tojson }}{{ mood }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}{{ '<s>assistant' if add_generation_prompt }}"
)


def look_up(store, records, **arguments):
    """For each record, the stored and the total blocks of each of its chains."""
    with catalog_of(store) as catalog, kv.Store(store, ram_size=0) as opened:
        (namespace,) = catalog.records.namespaces().values()
        chains = Chains(catalog, **arguments)
        return [
            [(opened.lookup(chain), len(chain)) for chain in chains.chains(prompt, namespace)]
            for prompt in require_prompts(records)
        ]


def look_up_where_no_model_can_run(*args, **kwargs):
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = mock.Mock(side_effect=RuntimeError("this machine has no kernels"))
    return look_up(*args, **kwargs)


@pytest.mark.engine
def test_text_chats_tools_adapters_and_salts_get_vllms_keys(tmp_path):
    store, adapter, template = tmp_path / "store", tiny_adapter(tmp_path / "sql"), tmp_path / "chat.jinja"
    template.write_text(TEMPLATE)
    call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": '{"b": 1,"a":2}'}}
    used = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": prose(70)}]
    records = [
        {"prompt": prose(100)},
        {"prompt": random_tokens(100), "cache_salt": "acme"},
        {"messages": chat(prose(200, 1)), "chat_template_kwargs": {"mood": "calm"}},
        {"messages": chat(prose(100, 2)) + used, "tools": TOOLS},
        {"messages": chat(prose(200, 3)), "model": "sql", "cache_salt": "acme"},
    ]
    flags = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "chat_template": template}
    with Server(tiny_model(), store, enable_lora=True, lora_modules=[f"sql={adapter}"], **flags) as server:
        blocks = [request(server, record)[0] // BLOCK for record in records]
    lone = {"messages": chat(prose(200, 1))[:1], "chat_template_kwargs": {"mood": "calm"}}
    unsalted, arguments = {**records[-1], "cache_salt": None}, ["--chat-template", str(template)]

    found = run_forked(look_up_where_no_model_can_run, store, [*records, lone, unsalted], arguments=arguments)
    assert found == [*([(count, count)] for count in blocks), [(6, 6)], [(0, blocks[-1])]]
    by_folder = {"arguments": arguments, "adapters": {"sql": str(adapter)}}
    assert run_forked(look_up, store, records[-1:], **by_folder) == [found[4]]
    tiny_adapter(adapter, seed=1)
    assert run_forked(look_up, store, records[-1:], **by_folder) == [found[-1]]


@pytest.mark.engine
def test_an_image_gets_vllms_keys(tmp_path):
    with Server(tiny_model("llava"), tmp_path, served_model_name="eyes", dtype="bfloat16") as server:
        blocks = request(server, {"messages": pictured(0)})[0] // BLOCK
    with_options = {"messages": pictured(0), "mm_processor_kwargs": {"do_rescale": True}}  # as it is by default
    records = [{"messages": pictured(0)}, {"messages": pictured(1)}, with_options]
    found = run_forked(look_up, tmp_path, records, tokenizer=str(tiny_model("llava")))
    assert found == [[(blocks, blocks)], [(2, blocks)], [(blocks, blocks)]] and blocks > 5
    with pytest.raises(RuntimeError, match="--tokenizer"):
        run_forked(look_up, tmp_path, records)


def test_token_ids_need_no_tokenizer_and_each_version_of_an_adapter_has_its_chain(tmp_path):
    import numpy

    namespace = kv.Namespace("nowhere", "ab" * 32, 4, (2,), "uint8", {"lookahead": 1})
    with kv.Store(tmp_path) as store:
        for digest, tokens in (("01", range(9)), ("02", range(5))):
            chain = namespace.chain(list(tokens), lora=kv.Lora("sql", digest * 32), lookahead=1)
            store.save(chain, numpy.zeros((len(chain), 2), "uint8"))
    records = [{"prompt": [*range(12)], **name} for name in ({"model": "sql"}, {"model": "base"}, {"adapter": "other"})]
    assert look_up(tmp_path, records) == [[(2, 2), (1, 2)], [(0, 2)], []]


def test_a_namespace_made_by_hand_knows_an_adapter_by_its_fingerprint(store, tmp_path):
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    with kit.open_store(store) as opened:
        assert kit.save(opened, kit.chain((1, 2), lora=kv.Lora("sql", kv.fingerprint(weights))))
    assert look_up(store, {"prompt": [1] * 8, "model": "sql"}, adapters={"sql": str(weights)}) == [[(2, 2)]]
