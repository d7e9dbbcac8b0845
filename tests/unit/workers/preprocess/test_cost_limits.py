"""Preprocess weighs work before it runs, bounds concurrent work, and prepares a shared prompt once."""

import asyncio
import struct
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from tests.support.attachments import encode_base64, make_png
from tests.support.pipeline import ATTEMPT, CONTEXT_LENGTH, Pipeline
from tests.support.templates import VISION_TEMPLATE
from tokenbus.schemas.bus_messages import GenerateRequest, PreprocessRequest, ResumeState
from tokenbus.schemas.encoder_options import ChatOptions, EmbeddingOptions, TokenizationOptions
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import ChatInput, InferenceRequest, RawPrompt, RequestParams
from tokenbus.schemas.stored.items import Attachment, Message
from tokenbus.workers.preprocess import attachments, input_resolver, request_builder, worker
from tokenbus.workers.preprocess.cost import estimate_size
from tokenbus.workers.preprocess.image_tokens import estimate_image_tokens
from tokenbus.workers.preprocess.prompt_builder import ResolvedInput
from tokenbus.workers.preprocess.request_builder import build_next_message, prepare_prompt
from tokenbus.workers.preprocess.work_budget import WorkBudget

PARAMS = RequestParams(id="id", tenant="tenant", created=0, model="model", encoder_options=ChatOptions(False))


@pytest.fixture(scope="module")
def builder():
    return Pipeline(VISION_TEMPLATE).prompt_builder


def make_message(params, request_input):
    request = InferenceRequest(params, request_input)
    return PreprocessRequest(key="key", attempt=ATTEMPT, request=request, resume_state=ResumeState(), retention_s=1)


def make_file_items(data, count=1):
    return [Message("user", [Attachment("file", encode_base64(data))] * count)]


def test_output_schema_of_40_kb_leaves_event_loop():
    resolved_input = ResolvedInput("tenant", ChatInput([], output_schema=bytes(40_000)), [])
    assert estimate_size(resolved_input) > worker._MAX_EVENT_LOOP_CHARACTERS


def test_choices_share_one_prepared_prompt(builder, monkeypatch):
    async def load_history(params, chat_input, retention_s):
        return chat_input.items, []

    prepare_spy = Mock(wraps=prepare_prompt)
    monkeypatch.setattr(worker, "prepare_prompt", prepare_spy)
    monkeypatch.setattr(worker, "LoadedModels", lambda *_: {ATTEMPT.model_id: builder})
    monkeypatch.setattr(input_resolver, "HistoryLoader", lambda _: SimpleNamespace(load_history=load_history))
    monkeypatch.setattr(input_resolver, "FileStore", Mock())
    node = Mock()

    async def run_choices():
        async with asyncio.TaskGroup() as tasks:
            node.connection.start_task = tasks.create_task
            preprocess_worker = worker.PreprocessWorker(node, Mock())
            for index in range(8):
                params = replace(PARAMS, choice_index=index, child_count=8)
                preprocess_worker.handle_message(make_message(params, ChatInput(make_file_items(b"text"))))
        assert preprocess_worker.is_idle

    asyncio.run(run_choices())
    assert prepare_spy.call_count == 1
    assert [type(call.args[1]) for call in node.send_message.call_args_list] == [GenerateRequest] * 8


def test_budget_queues_tenant_at_its_share_and_admits_others():
    async def check_admission():
        budget = WorkBudget(total_bytes=10, tenant_bytes=6)
        admitted_names = []

        async def hold_bytes(name, size):
            async with budget.reserve(tenant=name[0], size=size):
                admitted_names.append(name)
                await asyncio.Event().wait()

        sizes_by_name = {"a1": 100, "a2": 1, "a3": 6, "b1": 4, "c1": 1}
        tasks = {name: asyncio.create_task(hold_bytes(name, size)) for name, size in sizes_by_name.items()}
        await asyncio.sleep(0)
        assert admitted_names == ["a1", "b1"]
        for name in ("a2", "a1", "b1"):
            tasks[name].cancel()
            await asyncio.wait([tasks[name]])
        assert admitted_names == ["a1", "b1", "a3", "c1"]

    asyncio.run(check_admission())


def test_repeated_pdf_cannot_expand_past_charged_size(monkeypatch):
    async def extract_pdf_text(data):
        return "x" * 2**20

    monkeypatch.setattr(attachments.pdf, "extract_pdf_text", extract_pdf_text)
    conversion = attachments.AttachmentReader().read_attachments(
        make_file_items(b"%PDF-1.4", count=100), Mock(), tenant="tenant", supports_vision=False
    )
    with pytest.raises(ApiError, match="too much text"):
        asyncio.run(conversion)


@pytest.mark.parametrize("case_name", ["raw", "truncation", "tokenization"])
def test_oversized_prompt_is_rejected_from_its_prefix(builder, monkeypatch, case_name):
    text = "1" * 100_000
    params = replace(PARAMS, encoder_options=TokenizationOptions("tokens")) if case_name == "tokenization" else PARAMS
    chat_input = ChatInput([Message("user", text)], truncation="on_overflow" if case_name == "truncation" else None)
    prompt_input = RawPrompt(text) if case_name == "raw" else ResolvedInput("tenant", chat_input, chat_input.items)
    tokenizer_spy = Mock(wraps=builder.prompt_tokenizer.tokenizer)
    monkeypatch.setattr(builder.prompt_tokenizer, "tokenizer", tokenizer_spy)
    monkeypatch.setattr(builder, "model", replace(builder.model, context_length=100))
    monkeypatch.setattr(request_builder, "MAX_OVERSIZED_CHARACTERS", len(text) // 2)
    with pytest.raises(ApiError, match="too long"):
        prepare_prompt(builder, params, prompt_input)
    assert max(len(call.args[0]) for call in tokenizer_spy.encode.call_args_list) < len(text)


def test_overlong_embedding_input_is_named_by_index(builder):
    params = replace(PARAMS, encoder_options=EmbeddingOptions(as_base64=False))
    raw_prompt = RawPrompt([1] * (CONTEXT_LENGTH + 1), param="input[17]")
    with pytest.raises(ApiError) as error:
        build_next_message(builder, make_message(params, raw_prompt), prepare_prompt(builder, params, raw_prompt))
    assert (error.value.info.code, error.value.info.param) == ("context_length_exceeded", "input[17]")


@pytest.mark.parametrize(
    ("image_type", "header"),
    [
        ("png", make_png((0, 0, 0), 280)),
        ("gif", b"GIF89a" + struct.pack("<HH", 560, 140)),
        ("jpeg", b"\xff\xd8\xff\xe0\0\4ab\xff\xc2\0\x11\x08" + struct.pack(">HH", 140, 560)),
        ("webp", b"RIFF....WEBPVP8 " + bytes(10) + struct.pack("<HH", 560, 140)),
        ("webp", b"RIFF....WEBPVP8L" + bytes(5) + struct.pack("<I", 559 | 139 << 14)),
        ("webp", b"RIFF....WEBPVP8X" + bytes(8) + (559).to_bytes(3, "little") + (139).to_bytes(3, "little")),
    ],
    ids=["png", "gif", "jpeg", "webp-lossy", "webp-lossless", "webp-extended"],
)
def test_image_estimate_follows_dimensions(image_type, header):
    assert estimate_image_tokens(header, image_type) == 100
