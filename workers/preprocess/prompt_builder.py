"""Builds one model's prompt from a request's input, with the settings that constrain and parse the output."""

from typing import NamedTuple

from tokenbus.apis.json_size import check_embedded_json_size
from tokenbus.formats.families import FAMILIES, REASONING_FORMATS
from tokenbus.formats.grammar import TurnGrammar
from tokenbus.formats.markers import Markers
from tokenbus.schemas.bus_messages import PACKED_ID_BYTES, ParserConfig, StartState, StructuredOutput
from tokenbus.schemas.errors import make_bad_request_error, make_context_length_error
from tokenbus.schemas.membership import ModelInfo
from tokenbus.schemas.request import ChatInput, RawPrompt
from tokenbus.schemas.stored.items import PromptItem, Tool, ToolCallItem
from tokenbus.schemas.stored.tokens import SampledTokens
from tokenbus.storage.tokenizer_store import FAMILY_FILE, TokenizerFiles
from tokenbus.workers.preprocess.attachments import IMAGE_MARKER_PATTERN, make_attachment_error
from tokenbus.workers.preprocess.constraints import ConstraintBuilder, get_banned_token_bias
from tokenbus.workers.preprocess.message_adapter import TOOL_RESULT_CLOSE_TAG, TOOL_RESULT_OPEN_TAG
from tokenbus.workers.preprocess.packing import pack_ids
from tokenbus.workers.preprocess.parsed_tools import ParsedTools
from tokenbus.workers.preprocess.prompt_tokenizer import CachedTurn, PromptTokenizer
from tokenbus.workers.preprocess.renderer import PromptRenderer
from tokenbus.workers.preprocess.schema_cache import SchemaCache
from tokenbus.workers.preprocess.template import Template, load_template
from tokenbus.workers.preprocess.template_detection import find_image_placeholder, probe_template, render_sample_turns
from tokenbus.workers.preprocess.turns import group_turns
from tokenbus.workers.tokenizer import open_tokenizer

# If a prompt has more characters than this per token of context, its prefix is checked before it is tokenized in full.
_MAX_EXPECTED_CHARACTERS_PER_TOKEN = 16
_START_STATE_SUFFIX_CHARACTERS = 100  # How much of a prompt's end is searched for a reasoning marker.
_MISSING_TEMPLATE = Template("{{ raise_exception('the model has none. Give it one with --chat-template.') }}", {})
_RAW_PROMPT_PARSER_CONFIG = ParserConfig(None, None, "continuation")


class ResolvedInput(NamedTuple):
    """A ChatInput with its history loaded and its attachments converted to text and images."""

    tenant: str
    chat_input: ChatInput
    items: list[PromptItem]
    sampled_tokens: list[SampledTokens] = []
    images: list[str] = []


class Prompt(NamedTuple):
    packed_ids: bytes
    character_count: int = 0
    parser_config: ParserConfig = _RAW_PROMPT_PARSER_CONFIG
    structured_output: StructuredOutput | None = None
    logit_bias: dict[int, float] = {}
    stop_ids: tuple[int, ...] = ()
    images: list[str] = []

    @property
    def token_count(self) -> int:
        return len(self.packed_ids) // PACKED_ID_BYTES


class PromptBuilder:
    def __init__(self, model: ModelInfo, files: TokenizerFiles) -> None:
        self.model = model
        template = load_template(files) or _MISSING_TEMPLATE
        profile = probe_template(template, files.get(FAMILY_FILE, b"").decode() or None)
        family = FAMILIES[profile.family] if profile.family else None
        reasoning_format = REASONING_FORMATS[profile.reasoning_format] if profile.reasoning_format else None
        self.profile = profile
        self._family = family
        self._reasoning_format = reasoning_format

        tokenizer = open_tokenizer(files)
        added_tokens = tokenizer.compile().added_tokens
        added_token_texts = {token_id: token.content for token_id, token in added_tokens.items()}
        markers = Markers(family, reasoning_format, added_token_texts)
        self._grammar = TurnGrammar(family, reasoning_format, markers)
        self._constraint_builder = ConstraintBuilder(self._grammar)
        # Templates search message text for these strings, so they are escaped even if they are not tokens.
        template_markers = [TOOL_RESULT_OPEN_TAG, TOOL_RESULT_CLOSE_TAG]
        if reasoning_format:
            template_markers += [reasoning_format.open.strip(), reasoning_format.close]
        marker_source = template.source + "\0".join(markers.tokens_by_code_point.values())
        self.prompt_tokenizer = PromptTokenizer(
            tokenizer,
            added_tokens=added_tokens,
            is_marker=lambda text: text in marker_source,
            extra_escaped_strings=template_markers,
            sample_prompt=render_sample_turns(template, profile),
        )
        self._renderer = PromptRenderer(template, profile, self.prompt_tokenizer.escaper)

        self._image_placeholder = ""
        if model.supports_vision and profile.family != "gpt-oss":
            self._image_placeholder = find_image_placeholder(template)
        self.supports_vision = bool(self._image_placeholder)
        stop_tokens = family.stop_tokens if family else ()
        self.stop_ids = tuple(token_id for token_id, text in added_token_texts.items() if text in stop_tokens)
        self._parsed_tools = SchemaCache(self._parse_tools, lambda _, parsed_tools: parsed_tools.byte_count)

    def build_raw_prompt(self, raw_prompt: RawPrompt) -> Prompt:
        if isinstance(raw_prompt.prompt, list):
            return Prompt(pack_ids(raw_prompt.prompt))
        return Prompt(self.prompt_tokenizer.encode_raw(raw_prompt.prompt, raw_prompt.add_special_tokens))

    def build_chat_prompt(self, resolved_input: ResolvedInput, reject_oversized: bool = False) -> Prompt:
        """Render and tokenize `resolved_input`. With `reject_oversized`, fail early if it far exceeds the context."""
        tenant = resolved_input.tenant
        chat_input = resolved_input.chat_input
        escaper = self.prompt_tokenizer.escaper
        parsed_tools = self._parsed_tools.get_value((tenant, chat_input.tools)) if chat_input.tools else None
        arguments = [item.arguments for item in resolved_input.items if isinstance(item, ToolCallItem)]
        check_embedded_json_size(arguments, "The tool calls' `arguments` text")
        turns = group_turns(resolved_input.items, self._family, escaper)
        text = self._renderer.render_prompt(turns, parsed_tools, chat_input)
        images: list[str] = []
        if resolved_input.images:
            text, images = self._insert_image_placeholders(text, resolved_input)
        start_state = self._detect_start_state(text)
        if chat_input.prefill:
            text += self._get_answer_prefix(start_state) + escaper.escape_text(chat_input.prefill)
            start_state = "continuation"
        constraints = self._constraint_builder.get_constraints(
            chat_input, tenant=tenant, parsed_tools=parsed_tools, start_state=start_state
        )
        tool_choice = chat_input.tool_choice
        parser_config = ParserConfig(
            family=self.profile.family,
            reasoning_format=self.profile.reasoning_format,
            start_state=start_state,
            parameter_types=parsed_tools.parameter_types if parsed_tools and tool_choice.mode != "none" else None,
            allowed_tools=tool_choice.names,
            parallel_tool_calls=tool_choice.parallel,
            is_json_output=chat_input.output_schema is not None,
            tool_identities=parsed_tools.identities if parsed_tools else {},
            strict_tool_schemas=constraints.strict_tool_schemas,
            strict_output_schema=constraints.strict_output_schema,
        )
        if reject_oversized:
            self.reject_oversized_prompt(text, tenant)
        cached_turns = [
            (sampled_tokens.prompt_characters, self._get_cached_turn(tenant, sampled_tokens.ids))
            for sampled_tokens in resolved_input.sampled_tokens
            if sampled_tokens.tokenizer_digest == self.model.tokenizer_digest
        ]
        return Prompt(
            packed_ids=self.prompt_tokenizer.encode_prompt(text, tenant, cached_turns),
            character_count=len(text),
            parser_config=parser_config,
            structured_output=constraints.structured_output,
            logit_bias=get_banned_token_bias(chat_input, self._grammar),
            stop_ids=self.stop_ids,
            images=images,
        )

    def _parse_tools(self, cache_key: tuple[str, tuple[Tool, ...]]) -> ParsedTools:
        """Parse the tools in `cache_key`, which is (tenant, tools), so that tenants share no entry."""
        _, tools = cache_key
        if self._family is None:
            message = f"The model {self.model.name!r} calls tools in a format that tokenbus does not know."
            raise make_bad_request_error(message, "tools", "unsupported_tool_format")
        return ParsedTools(tools, self._family, self.prompt_tokenizer.escaper)

    def _insert_image_placeholders(self, text: str, resolved_input: ResolvedInput) -> tuple[str, list[str]]:
        """Return `text` with the model's placeholder for each image marker, and the images in prompt order."""
        image_indexes = IMAGE_MARKER_PATTERN.findall(text)
        contents = (getattr(item, "content", "") for item in resolved_input.items)
        expected_count = sum(len(IMAGE_MARKER_PATTERN.findall(content)) for content in contents)
        if len(image_indexes) != expected_count:
            raise make_attachment_error(
                f"The model's chat template renders {len(image_indexes)} images, but the input has {expected_count}."
            )
        images = [resolved_input.images[int(index)] for index in image_indexes]
        return IMAGE_MARKER_PATTERN.sub(lambda _: self._image_placeholder, text), images

    def _detect_start_state(self, text: str) -> StartState:
        """Return the output parser's initial state, given the reasoning marker that the prompt `text` ends with."""
        if self._reasoning_format is None or (self._family and self._family.answer_open):
            return "open"
        suffix = text[-_START_STATE_SUFFIX_CHARACTERS:].rstrip()
        if suffix.endswith(self._reasoning_format.open.strip()):
            return "reasoning"
        return "answer" if suffix.endswith(self._reasoning_format.close) else "open"

    def _get_answer_prefix(self, start_state: StartState) -> str:
        """Return the markers that must precede answer text in `start_state`."""
        if self._reasoning_format and start_state == "reasoning":
            return self._reasoning_format.close
        return self._family.answer_open if self._family else ""

    def reject_oversized_prompt(self, text: str, tenant: str) -> None:
        """Raise, with an extrapolated token count, if a prefix of `text` already exceeds the context length."""
        context_length = self.model.context_length
        prefix_length = context_length * _MAX_EXPECTED_CHARACTERS_PER_TOKEN
        if len(text) > prefix_length:
            token_count = len(self.prompt_tokenizer.encode_prompt(text[:prefix_length], tenant)) // PACKED_ID_BYTES
            if token_count > context_length:
                raise make_context_length_error(token_count * len(text) // prefix_length, context_length)

    def _get_cached_turn(self, tenant: str, token_ids: list[int]) -> CachedTurn:
        # The template writes its own end-of-turn token, which may differ from the sampled one.
        if token_ids and token_ids[-1] in self.model.eos_ids + self.stop_ids:
            token_ids = token_ids[:-1]
        return self.prompt_tokenizer.get_cached_turn(tenant, tuple(token_ids))
