"""Text in the formats that models generate, for the scripts of mock engines."""

import json

TOOL_RESULT_MARKER = "</tool_response>"  # A Qwen prompt contains this if it has a tool result.
REASONING_BLOCK = "<think>\nLet me see.\n</think>\n\n"


def format_hermes_call(name, arguments_json):
    """Return a tool call in the Hermes format, with `arguments_json` inserted verbatim."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments_json}}}\n</tool_call>'


def format_tool_call(name, **arguments):
    """Return a tool call in the Hermes format, which the default test model uses."""
    return format_hermes_call(name, json.dumps(arguments))


def format_find_call(arguments_json='{"q": "oak"}'):
    """Return a call of `FIND_TOOL` in the Hermes format."""
    return format_hermes_call("find", arguments_json)


def format_xml_call(name, **arguments):
    """Return a tool call in Qwen's XML format."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
