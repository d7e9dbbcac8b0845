"""Estimates and limits the memory that a call's child requests take. Each has a copy of the parameters and an input."""

import msgspec

from tokenbus.apis.json_size import measure_json
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import InferenceCall

_MIB = 2**20
# Workers process parameters on their event loops, so this limit also bounds how long they stall other streams.
MAX_PARAMETER_COPY_BYTES = 16 * _MIB
MAX_INPUT_COPY_BYTES = 32 * _MIB


def measure_copies(call: InferenceCall) -> int:
    """Return the bytes that the child requests of `call` take beyond the call itself. Raise a 413 above a limit."""
    child_count = len(call.inputs) * call.choice_count
    if child_count == 1:
        return 0
    parameter_bytes = (child_count - 1) * _estimate_decoded_bytes(call.params)
    if parameter_bytes > MAX_PARAMETER_COPY_BYTES:
        subject = f"Prompts times `n` make {child_count} copies of `logit_bias`, `stop` and the other parameters"
        raise _make_copy_error(subject, parameter_bytes, MAX_PARAMETER_COPY_BYTES)
    if call.choice_count == 1:
        return parameter_bytes
    input_bytes = (call.choice_count - 1) * _estimate_decoded_bytes(call.inputs)
    if input_bytes > MAX_INPUT_COPY_BYTES:
        raise _make_copy_error(f"`n` makes {call.choice_count} copies of the input", input_bytes, MAX_INPUT_COPY_BYTES)
    return parameter_bytes + input_bytes


def _estimate_decoded_bytes(value: object) -> int:
    document = msgspec.json.encode(value)
    return len(document) + measure_json(document).object_bytes


def _make_copy_error(subject: str, size: int, max_size: int) -> ApiError:
    message = f"{subject}, which need {size / _MIB:.1f} MiB. The limit is {max_size // _MIB} MiB: split the request."
    return ApiError(413, "request_too_large", message)
