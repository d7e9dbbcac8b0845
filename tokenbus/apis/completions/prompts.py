"""Decodes a prompt field: text or token ids, for one prompt or a list of prompts."""

from typing import Annotated, cast

from msgspec import Meta

from tokenbus.apis.common_fields import MAX_CHILD_REQUESTS, TokenId
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.request import RawPrompt

type Prompts = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]


def parse_prompts(value: Prompts, param: str, add_special_tokens: bool | None = None) -> list[RawPrompt]:
    """Return the prompts in `value`, which is the request field named `param`."""
    element_types = {type(element) for element in value} if isinstance(value, list) else set()
    if len(element_types) > 1:
        raise make_bad_request_error(f"`{param}` mixes text and token ids.", param, "invalid_value")
    is_single_prompt = isinstance(value, str) or element_types == {int}
    prompts = cast(list[str | list[int]], [value] if is_single_prompt else value)
    if len(prompts) > MAX_CHILD_REQUESTS:
        raise make_bad_request_error(
            f"`{param}` has {len(prompts)} prompts, and the limit is {MAX_CHILD_REQUESTS}.", param
        )
    raw_prompts = []
    for index, prompt in enumerate(prompts):
        param_path = param if is_single_prompt else f"{param}[{index}]"
        if not prompt:
            raise make_bad_request_error(f"`{param_path}` must not be empty.", param_path, "invalid_value")
        raw_prompts.append(RawPrompt(prompt, add_special_tokens is not False, param_path))
    return raw_prompts
