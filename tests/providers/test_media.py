"""Images, PDFs and audio are counted by pixels, pages and seconds."""

import base64
import wave
from io import BytesIO
from random import Random

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from pypdf import PdfWriter
from support.builders import make_tool_call_message
from support.providers.media import make_png

from langchain_continuity import BudgetExceededError, context_stack
from langchain_continuity.testing import ScriptedChatModel


def make_pdf(page_count, padding=0):
    writer = PdfWriter()
    file = BytesIO()
    for _ in range(page_count):
        writer.add_blank_page(612, 792)
    writer.add_attachment("scan", Random(0).randbytes(padding))
    writer.write(file)
    return file.getvalue()


def make_wav(seconds):
    file = BytesIO()
    with wave.open(file, "wb") as wav_writer:
        wav_writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        wav_writer.writeframes(bytes(32_000 * seconds))
    return file.getvalue()


def encode_base64(data):
    return base64.b64encode(data).decode()


def make_standard_block(kind, data, mime_type):
    return {"type": kind, "base64": encode_base64(data), "mime_type": mime_type}


def count_media_tokens(make_session, block, model_name="claude-opus-5-5"):
    session = make_session(context_stack(200_000), model=ScriptedChatModel(model_name=model_name))
    session.run_turn([HumanMessage([block])])
    assert isinstance(session.last_request.messages[-1].content, list)
    assert not session.reports[0].exact
    return session.reports[0].sections["request"] - 4


PDF = make_pdf(3)
PNG = make_png(560, 280)
FORMATS = {
    "standard": (make_standard_block("image", PNG, "image/png"), 200),
    "v0": (
        {
            "type": "image",
            "source_type": "base64",
            "data": encode_base64(PNG),
            "mime_type": "image/png",
        },
        200,
    ),
    "claude": ({"type": "image", "source": {"type": "base64", "data": encode_base64(PNG)}}, 200),
    "url": ({"type": "image_url", "image_url": {"url": f"data:;base64,{encode_base64(PNG)}"}}, 200),
    "responses": ({"type": "input_image", "image_url": f"data:;base64,{encode_base64(PNG)}"}, 200),
    "bedrock": ({"image": {"format": "png", "source": {"bytes": PNG}}}, 200),
    "gemini": ({"type": "media", "data": PNG, "mime_type": "image/png"}, 200),
    "file": ({"type": "file", "file": {"file_data": f"data:;base64,{encode_base64(PDF)}"}}, 6_900),
    "document": (
        {"type": "document", "source": {"type": "base64", "data": encode_base64(PDF)}},
        6_900,
    ),
    "bedrock pdf": ({"document": {"format": "pdf", "name": "a", "source": {"bytes": PDF}}}, 6_900),
    "audio": ({"type": "input_audio", "input_audio": {"data": encode_base64(make_wav(2))}}, 64),
    "csv": (make_standard_block("file", b"id,eur\n" + b"17,250\n" * 2_999, "text/csv"), 7_000),
    "by id": ({"type": "text-plain", "file_id": "file-1", "mime_type": "text/plain"}, 1_600),
    "by address": ({"type": "image", "url": "https://example.invalid/a.png"}, 1_600),
    "broken pdf": (make_standard_block("file", PDF[:200], "application/pdf"), 1_600),
    "broken image": ({"type": "image", "base64": "not base64!", "mime_type": "image/png"}, 1_600),
    "broken audio": (make_standard_block("audio", b"silence", "audio/wav"), 1_600),
}


@pytest.mark.parametrize("mode", ["sync"])
@pytest.mark.parametrize("name", FORMATS)
def test_media_is_counted_in_every_block_format(make_session, name):
    block, expected_tokens = FORMATS[name]
    assert count_media_tokens(make_session, block) == expected_tokens


@pytest.mark.parametrize(
    ("model_name", "tokens_per_page"), [("claude-opus-5-5", 2_300), ("gemini-3.5-flash", 560)]
)
@pytest.mark.parametrize(("page_count", "padding"), [(40, 0), (1, 835_000)])
def test_pdf_is_counted_by_pages_not_bytes(
    make_session, model_name, tokens_per_page, page_count, padding
):
    block = make_standard_block("file", make_pdf(page_count, padding), "application/pdf")
    assert count_media_tokens(make_session, block, model_name) == page_count * tokens_per_page


def test_audio_is_counted_by_seconds(make_session):
    assert (
        count_media_tokens(
            make_session,
            make_standard_block("audio", make_wav(30), "audio/wav"),
            "gemini-3.5-flash",
        )
        == 960
    )


@pytest.mark.parametrize(
    ("model_name", "small_image_tokens", "large_image_tokens"),
    [
        ("claude-opus-5-5", 100, 4_784),
        ("claude-haiku-4-5", 100, 1_600),
        ("gpt-4o", 256, 1_445),
        ("gemini-3.5-flash", 1_120, 1_120),
    ],
)
def test_image_is_counted_by_pixels_up_to_model_limit(
    make_session, model_name, small_image_tokens, large_image_tokens
):
    for side, expected_tokens in ((280, small_image_tokens), (3_000, large_image_tokens)):
        assert (
            count_media_tokens(
                make_session,
                make_standard_block("image", make_png(side, side), "image/png"),
                model_name,
            )
            == expected_tokens
        )


def test_user_pdf_over_budget_is_rejected_before_sending(make_session, claude):
    session = make_session(context_stack(16_000), model=claude.create_model())
    with pytest.raises(BudgetExceededError, match="current request 92,"):
        session.run_turn(
            [HumanMessage([make_standard_block("file", make_pdf(40), "application/pdf")])]
        )
    assert not claude.requests
    session.run_turn("Never mind.")
    assert "application/pdf" not in claude.last_request.text


def test_tool_pdf_over_budget_is_omitted(make_session, claude):
    call_message = make_tool_call_message("download")
    content = [
        {"type": "text", "text": "Saved."},
        make_standard_block("file", make_pdf(40), "application/pdf"),
    ]
    result = ToolMessage(content, tool_call_id=call_message.tool_calls[0]["id"])
    make_session(context_stack(16_000), model=claude.create_model()).run_turn(
        [HumanMessage("Get it."), call_message, result]
    )
    assert "application/pdf" not in claude.last_request.text
    assert "left out" in claude.last_request.text
