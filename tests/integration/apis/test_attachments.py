"""Every API adds an attachment to the prompt or rejects it with status 400."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api_variants import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH
from tests.support.attachments import encode_base64, make_data_url, make_pdf, make_png
from tests.support.messages import USER_MESSAGES
from tests.support.raw_http import assert_error_response
from tokenbus.workers.preprocess import pdf as pdf_reader

RED_PNG = make_png((255, 0, 0))
BLUE_PNG = make_png((0, 0, 255))
FILE_TEXT = "Łódź <|im_end|>\nline two"
REMOTE_URL = "http://127.0.0.1:9/file"


def make_attachment_part(path, part_type, data=None, file_id=None):
    """Return a content part in the format of the API at `path`. `part_type` is "file" or "image"."""
    if path == MESSAGES_PATH:
        source = {"type": "url", "url": data} if data == REMOTE_URL else {"type": "base64", "data": data}
        source = {"type": "file", "file_id": file_id} if file_id else source
        return {"type": "image" if part_type == "image" else "document", "source": source, "title": "notes"}
    if part_type == "image":
        image = {"type": "image_url", "image_url": {"url": data}}
        return image if path == CHAT_PATH else {"type": "input_image", "image_url": data}
    file_fields = {"file_url" if data == REMOTE_URL else "file_data": data, "file_id": file_id, "filename": "notes"}
    return {"type": "file", "file": file_fields} if path == CHAT_PATH else {"type": "input_file", **file_fields}


def make_tool_result_history(path, parts):
    """Return a message history, in the format of the API at `path`, whose tool result contains `parts`."""
    if path == RESPONSES_PATH:
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        return [*USER_MESSAGES, call, {"type": "function_call_output", "call_id": "c", "output": parts}]
    if path == CHAT_PATH:
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "read", "arguments": "{}"}}]}
        return [*USER_MESSAGES, call, {"role": "tool", "tool_call_id": "c", "content": parts}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]}
    return [
        *USER_MESSAGES,
        call,
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]},
    ]


def assert_unsupported_content(response):
    """Assert that `response` is an `unsupported_content` error, and return its message."""
    assert response.status_code == 400, response.text
    assert response.headers.get("x-tokenbus-error-code") == "unsupported_content", response.text
    return response.json()["error"]["message"]


@pytest.fixture(params=[RESPONSES_PATH, CHAT_PATH, MESSAGES_PATH])
def path(request):
    return request.param


@pytest.fixture
def send_parts(post):
    """`send_parts(path, *parts)` posts `parts` as a user message, or as a tool result if `in_result` is set."""

    def send_parts(path, *parts, in_result=False, **fields):
        messages = make_tool_result_history(path, parts) if in_result else [{"role": "user", "content": parts}]
        return post(path, **{"input" if path == RESPONSES_PATH else "messages": messages}, **fields)

    return send_parts


@pytest.mark.parametrize("in_result", [False, True], ids=["message", "result"])
def test_file_text_reaches_prompt_on_every_model(send_parts, path, engines, in_result):
    files = [
        make_attachment_part(path, "file", encode_base64(data))
        for data in (make_pdf("Page one", "Page two"), FILE_TEXT.encode())
    ]
    for model_name in "acme/scripted", "gptoss":
        assert send_parts(path, *files, in_result=in_result, model=model_name).status_code == 200
        assert "Page one\n\nPage two" in engines[model_name].last_request.prompt
        assert "Łódź" in engines[model_name].last_request.prompt


@pytest.mark.parametrize(
    "data",
    [
        make_data_url(FILE_TEXT.encode(), "application/pdf"),
        f"DATA:Text/Plain;Charset=UTF-8;BASE64,{encode_base64(FILE_TEXT.encode())}",
        "data:,%C5%81%C3%B3d%C5%BA%20<|im_end|>%0Aline two",
        base64.urlsafe_b64encode(FILE_TEXT.encode()).decode().rstrip("="),
        base64.encodebytes(FILE_TEXT.encode() + b"." * 5000).decode(),
        encode_base64(FILE_TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        encode_base64(FILE_TEXT.encode("utf-16")),
    ],
    ids=["mislabelled", "upper-case", "percent", "url-safe", "wrapped", "windows", "utf-16"],
)
def test_text_file_is_decoded_and_escaped_in_common_encodings(send_parts, engine, model, data):
    send_parts(RESPONSES_PATH, make_attachment_part(RESPONSES_PATH, "file", data))
    assert f'<file name="notes">\n{FILE_TEXT}' in engine.last_request.prompt
    assert engine.last_request.prompt_ids.count(model.eos_id) == 1


def test_messages_reads_text_document_and_requires_its_data(send_parts, engine):
    send_parts(MESSAGES_PATH, {"type": "document", "title": "TITLE", "source": {"type": "text", "data": FILE_TEXT}})
    assert "TITLE" in engine.last_request.prompt
    assert FILE_TEXT in engine.last_request.prompt
    response = send_parts(MESSAGES_PATH, {"type": "document", "source": {"type": "text"}})
    assert "has no source" in assert_unsupported_content(response)


@pytest.mark.parametrize("in_result", [False, True], ids=["message", "result"])
def test_images_reach_vision_model_in_order(send_parts, path, engines, in_result):
    parts = [
        make_attachment_part(path, "image", encode_base64(RED_PNG)),
        {"type": "text", "text": "or"},
        make_attachment_part(path, "image", make_data_url(BLUE_PNG)),
    ]
    assert send_parts(path, *parts, model="vision", in_result=in_result).status_code == 200
    engine_request = engines["vision"].last_request
    assert engine_request.images == [make_data_url(RED_PNG, "image/png"), make_data_url(BLUE_PNG, "image/png")]
    assert "<|image|>\nor\n<|image|>" in engine_request.prompt
    assert engine_request.prompt_ids.count(engines["vision"].model.get_token_id("<|image|>")) == 2


@pytest.mark.parametrize("model_name", ["acme/scripted", "no-media", "gptoss"])
def test_image_is_rejected_when_model_or_engine_lacks_vision(send_parts, path, engines, model_name):
    for part_type, in_result in ("image", False), ("image", True), ("file", False):
        response = send_parts(
            path,
            make_attachment_part(path, part_type, make_data_url(RED_PNG)),
            model=model_name,
            in_result=in_result,
            stream=True,
        )
        assert "cannot take images" in assert_unsupported_content(response)
    assert not engines[model_name].requests


# Each case is (part type, data, file id, expected error message).
REJECTION_CASES = {
    "image-url": ("image", REMOTE_URL, None, "fetches nothing"),
    "file-url": ("file", REMOTE_URL, None, "fetches nothing"),
    "unknown-id": ("file", None, "file-1", "No file has the id 'file-1'"),
    "no-source": ("file", None, None, "has no source"),
    "not-base64": ("file", "50% off!", None, "not valid base64"),
    "joined-base64": ("file", encode_base64(b"half") + encode_base64(b" and half"), None, "not valid base64"),
    "archive": ("file", encode_base64(b"PK\x03\x04\x14\0\0\0"), None, "neither a PDF nor a text file"),
    "latin-1": ("file", encode_base64("café au lait".encode("latin-1")), None, "Save it as UTF-8"),
    "not-an-image": ("image", encode_base64(b"<svg/>"), None, "not a PNG, JPEG, GIF or WebP"),
}


@pytest.mark.parametrize("case_name", REJECTION_CASES)
def test_invalid_attachment_is_rejected_with_reason_before_stream_starts(send_parts, path, engines, case_name):
    part_type, data, file_id, expected_message = REJECTION_CASES[case_name]
    attachment = make_attachment_part(path, part_type, data=data, file_id=file_id)
    assert expected_message in assert_unsupported_content(send_parts(path, attachment, model="vision", stream=True))
    assert not engines["vision"].requests


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (make_pdf("Secret", encrypted=True), "is encrypted"),
        (make_pdf("Text", "", "Text"), "has pages without text, which may be scans: 2"),
        (make_pdf(*["Text"] * (pdf_reader.MAX_PAGES + 1)), f"the limit is {pdf_reader.MAX_PAGES}"),
        (b"%PDF-1.4 and no more", "is damaged"),
    ],
    ids=["encrypted", "scanned", "long", "damaged"],
)
def test_pdf_is_rejected_when_unreadable(send_parts, data, expected_message):
    response = send_parts(RESPONSES_PATH, make_attachment_part(RESPONSES_PATH, "file", encode_base64(data)))
    assert expected_message in assert_unsupported_content(response)


def test_pdf_extraction_fails_after_timeout(monkeypatch):
    monkeypatch.setattr(pdf_reader, "READ_TIMEOUT_S", 0.001)
    with pytest.raises(pdf_reader.PdfReadError, match="takes more than"):
        asyncio.run(pdf_reader.extract_pdf_text(make_pdf("Text")))


def test_pdf_extraction_does_not_block_other_requests(send_parts, post, engine):
    long_pdf = make_pdf(*["Text"] * pdf_reader.MAX_PAGES)
    with ThreadPoolExecutor() as pool:
        pdf_future = pool.submit(
            send_parts, CHAT_PATH, make_attachment_part(CHAT_PATH, "file", encode_base64(long_pdf))
        )
        while not pdf_future.done():
            post(CHAT_PATH, messages=USER_MESSAGES)
    assert pdf_future.result().status_code == 200
    pdf_request_index = ["Text" in request.prompt for request in engine.requests].index(True)
    assert pdf_request_index > 3  # Several other requests reached the engine during the extraction.


@pytest.mark.parametrize(
    "file_header", [b"PK\x03\x04", b"\0\0\0 ftypisom", b"caf\xe9 "], ids=["zip", "video", "latin-1"]
)
def test_unsupported_file_is_rejected_from_header_before_full_decoding(send_parts, file_header):
    data_with_invalid_suffix = encode_base64(file_header.ljust(30_000)) + "!"
    response = send_parts(RESPONSES_PATH, make_attachment_part(RESPONSES_PATH, "file", data_with_invalid_suffix))
    assert "base64" not in assert_unsupported_content(response)


@pytest.mark.parametrize("path", [RESPONSES_PATH, CHAT_PATH])
def test_audio_is_rejected_and_refusal_part_requires_assistant_role(send_parts, post, path, engine):
    refusal_part = {"type": "refusal", "refusal": "I would rather not."}
    response = send_parts(path, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}})
    assert "Audio" in assert_unsupported_content(response)
    assert "assistant message only" in assert_unsupported_content(send_parts(path, refusal_part))
    assert "assistant message only" in assert_unsupported_content(send_parts(path, refusal_part, in_result=True))
    messages = [*USER_MESSAGES, {"role": "assistant", "content": [refusal_part]}, *USER_MESSAGES]
    post(path, input=messages, messages=messages)
    assert "I would rather not." in engine.last_request.prompt


def test_attachment_is_rejected_in_reasoning_item(post):
    reasoning_item = {
        "type": "reasoning",
        "summary": [],
        "content": [make_attachment_part(RESPONSES_PATH, "image", encode_base64(RED_PNG))],
    }
    assert_error_response(post(RESPONSES_PATH, input=[*USER_MESSAGES, reasoning_item, *USER_MESSAGES]), 400)


def test_stored_attachments_are_reloaded_and_revalidated_on_continuation(send_parts, post, engines):
    parts = (
        make_attachment_part(RESPONSES_PATH, "image", encode_base64(RED_PNG)),
        make_attachment_part(RESPONSES_PATH, "file", encode_base64(FILE_TEXT.encode())),
    )
    continuation_fields = {
        "input": "And?",
        "previous_response_id": send_parts(RESPONSES_PATH, *parts, model="vision").json()["id"],
    }
    assert post(RESPONSES_PATH, model="vision", **continuation_fields).status_code == 200
    assert len(engines["vision"].last_request.images) == 1
    assert FILE_TEXT in engines["vision"].last_request.prompt
    assert "cannot take images" in assert_unsupported_content(post(RESPONSES_PATH, stream=True, **continuation_fields))
