"""Requests in each API, with a template that renders their tools."""

from tests.warmup.support import prose

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def text(content, **more):
    return {"type": "text", "text": content, **more}


def chat_body(seed, question="Where is it?"):
    tool = {"type": "function", "function": {"name": f"c{seed}", "description": "Finds", "parameters": SCHEMA}}
    messages = [{"role": "system", "content": prose(150, seed)}, {"role": "user", "content": question}]
    return {"messages": messages, "tools": [tool], "max_tokens": 2}


def messages_body(seed, question="Where is it?"):
    return {
        "system": [text(prose(80, seed)), text(prose(70, seed + 1), cache_control={"type": "ephemeral"})],
        "tools": [{"name": f"m{seed}", "description": "Finds", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"id": "A"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "x"}, text(question)]},
        ],
        "max_tokens": 2,
    }


def responses_body(seed, question="Where is it?"):
    return {
        "instructions": prose(150, seed),
        "tools": [{"type": "function", "name": f"r{seed}", "description": "Finds", "parameters": SCHEMA}],
        "input": [
            {"role": "user", "content": "Hello"},
            {"type": "function_call", "call_id": "t", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "t", "output": "x"},
            {"role": "user", "content": [{"type": "input_text", "text": question}]},
        ],
        "max_output_tokens": 2,
    }


BODIES = {"/v1/chat/completions": chat_body, "/v1/messages": messages_body, "/v1/responses": responses_body}
