"""Runs preprocessing and postprocessing in the test process, for any chat template."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.support.messages import DEFAULT_MESSAGES
from tests.support.model import FAMILY_TOKEN_PATTERN, HARMONY_TOKENS, build_model
from tests.support.templates import read_template
from tokenbus.apis.chat.decoder import decode_request
from tokenbus.schemas.bus_messages import Attempt, PostprocessParams, ResumeState, StreamHeader
from tokenbus.schemas.membership import ModelInfo
from tokenbus.workers.postprocess.detokenizer import Detokenizer
from tokenbus.workers.postprocess.output_processor import OutputProcessor
from tokenbus.workers.preprocess.packing import unpack_ids
from tokenbus.workers.preprocess.prompt_builder import PromptBuilder, ResolvedInput

CONTEXT_LENGTH = 1_000_000
ATTEMPT = Attempt(
    attempt_id="key", serial=0, model_id="id", coordinator="", preprocessor="", dispatcher="", postprocessor=""
)


class Pipeline:
    """A prompt builder and a detokenizer for a model with the chat template `source`."""

    def __init__(self, source, family=None, extra_tokens=()):
        special_tokens = [*FAMILY_TOKEN_PATTERN.findall(source), *extra_tokens]
        if "<|channel|>" in source:
            special_tokens += HARMONY_TOKENS
        with tempfile.TemporaryDirectory() as directory:
            self.model = build_model(
                Path(directory), chat_template=source, special=special_tokens, eos="<|eos|>", small=True
            )
            files = {file.name: file.read_bytes() for file in Path(directory).iterdir()}
        if family:
            files["family"] = family.encode()
        model_info = ModelInfo("id", "model", CONTEXT_LENGTH, (self.model.eos_id,), {}, "files")
        self.prompt_builder = PromptBuilder(model_info, files)
        self.detokenizer = Detokenizer(model_info, files)

    def preprocess(self, messages, **fields):
        """Return the request parameters and the prompt of a Chat Completions request."""
        call = decode_request(json.dumps({"model": "model", "messages": messages, **fields}).encode(), "tenant")
        (chat_input,) = call.inputs
        return call.params, self.prompt_builder.build_chat_prompt(ResolvedInput("tenant", chat_input, chat_input.items))

    def encode_prompt(self, messages, **fields):
        _, prompt = self.preprocess(messages, **fields)
        return unpack_ids(prompt.packed_ids)

    def render_prompt(self, messages, **fields):
        return self.model.decode(self.encode_prompt(messages, **fields))

    def parse_output(self, chunks, messages=DEFAULT_MESSAGES, finish_reason="stop", **fields):
        """Return the Chat Completions choice for an engine that sends `chunks`, each a list of token ids."""
        params, prompt = self.preprocess(messages, **fields)
        sampling = replace(params.sampling, stop_token_ids=self.prompt_builder.stop_ids)
        postprocess_params = PostprocessParams(
            params=replace(params, sampling=sampling),
            resume_state=ResumeState(),
            parser_config=prompt.parser_config,
            prompt_characters=0,
        )
        processor = OutputProcessor(self.detokenizer, StreamHeader(ATTEMPT, b"", 1, 0), postprocess_params)
        outputs = [processor.process_tokens(chunk, None) for chunk in chunks]
        # Only the final output has usage. A stop token or stop string produces it before the engine finishes.
        final_output = next((output for output in outputs if output and output.usage), None)
        if final_output is None:
            final_output = processor.process_tokens([], finish_reason)
        return json.loads(final_output.data)["choices"][0]


@functools.lru_cache(2)
def load_template_pipeline(template_name):
    """Return a pipeline for the published template `template_name`."""
    return Pipeline(read_template(template_name))


def parse_choice_calls(choice):
    """Return the name and the parsed arguments of each tool call in `choice`."""
    calls = choice["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def split_randomly(token_ids, rng):
    """Split `token_ids` into chunks, some of which may be empty."""
    offsets = sorted(rng.sample(range(len(token_ids) + 1), k=rng.randint(0, len(token_ids) // 2)))
    return [token_ids[start:end] for start, end in itertools.pairwise([0, *offsets, len(token_ids)])]
