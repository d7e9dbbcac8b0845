"""Messages, items and tools for request bodies."""

USER_MESSAGES = [{"role": "user", "content": "Hi"}]
DEFAULT_MESSAGES = [{"role": "user", "content": "Go."}]  # The default input of `turns.py` and `pipeline.py`.
FIND_SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
FIND_TOOL = {"name": "find", "description": "Finds.", "parameters": FIND_SCHEMA}
ANTHROPIC_FIND_TOOL = {"name": "find", "description": "Finds.", "input_schema": FIND_SCHEMA}
ADAPTIVE_THINKING = {"type": "adaptive"}


def make_message(role, content):
    return {"role": role, "content": content}


def make_user_message(content):
    return make_message("user", content)


def make_tool_call_message(call_id, name, arguments_json):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments_json}}
    return {"role": "assistant", "tool_calls": [call]}


def make_tool_result_message(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def make_function_tool(name, properties, required=(), **schema_fields):
    """Return a Chat Completions tool. `schema_fields` are added to its parameter schema."""
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema_fields}
    return {"type": "function", "function": {"name": name, "description": f"About {name}.", "parameters": parameters}}


def make_named_tool_choice(name):
    return {"type": "function", "function": {"name": name}}


def make_item_reference(item):
    return {"type": "item_reference", "id": item.id}


def dump_output_items(response):
    """Return the output items of `response` as JSON objects, for the input of a later request."""
    return [item.model_dump(mode="json") for item in response.output]
