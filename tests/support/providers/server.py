"""A mock provider on the loopback interface, and LangChain's real client for it."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from threading import Thread
from typing import NamedTuple
from uuid import uuid4

import tiktoken

from support.providers.claude import Bedrock, Claude, Converse
from support.providers.gemini_interactions import Interactions
from support.providers.open_models import LlamaCpp, Ollama
from support.providers.prompt_caches import create_prompt_cache
from support.providers.protocols import (
    Completions,
    Gemini,
    RequestRejectedError,
    Responses,
    find_breakpoints,
    strip_breakpoints,
)

PROTOCOLS = {
    "completions": Completions,
    "responses": Responses,
    "claude": Claude,
    "gemini": Gemini,
    "bedrock": Bedrock,
    "converse": Converse,
    "ollama": Ollama,
    "llama.cpp": LlamaCpp,
}
_SPECIALIZED_PROTOCOLS = {"interactions": Interactions}
"""Those that support only some of the tests, which request them by name."""
SERVER_SUMMARY = "The server summarized the conversation."
DEFAULT_MODELS = {
    "interactions": "gemini-4-neon",
    "claude": "claude-opus-5-5",
    "gemini": "gemini-3.5-flash",
    "bedrock": "us.anthropic.claude-opus-5-5",
    "converse": "us.anthropic.claude-opus-5-5",
    "ollama": "qwen3",
    "llama.cpp": "ministral-3",
}


@dataclass
class Reply:
    text: str = ""
    tool_calls: list = field(default_factory=list)
    """`(call_id, name, JSON arguments)` for each call."""
    truncated: bool = False
    extra_blocks: list = field(default_factory=list)
    """Content blocks of server-side tools."""
    extra_tokens: int = 0
    has_reasoning: bool = True
    is_paused: bool = False
    caller: dict | None = None
    """The running code that makes `tool_calls`."""
    citations: list = field(default_factory=list)
    response_fields: dict = field(default_factory=dict)
    summary: str = ""
    """The content of a compaction block. The server sets it above its compaction threshold."""


def make_tool_reply(*names, **args):
    """Return a `Reply` that calls each tool in `names` with `args`."""
    return Reply(tool_calls=[(f"call_{uuid4().hex[:8]}", name, json.dumps(args)) for name in names])


class Usage(NamedTuple):
    input: int
    cache_read: int
    cache_write: int
    output: int
    reasoning: int


@dataclass
class ReceivedRequest:
    body: dict
    items: list
    """What the model reads, after the server's own edits."""
    tool_names: list
    tokens: int
    betas: str
    breakpoint_indexes: list
    cache_read_tokens: int = 0

    @property
    def text(self):
        return json.dumps(self.items, ensure_ascii=False)

    @property
    def reasoning_block_count(self):
        return sum(map(_has_reasoning, self.items))

    def extends(self, earlier):
        return json.dumps(self.items[: len(earlier.items)]) == json.dumps(earlier.items)


def _has_reasoning(item):
    return isinstance(item, dict) and (
        item.get("type") in ("thinking", "reasoning")
        or any("thoughtSignature" in part for part in item.get("parts", ()))
    )


def _starts_user_turn(item):
    if not isinstance(item, dict) or item.get("role") != "user":
        return False
    return item.get("type") != "tool_result" and "functionResponse" not in str(item)[:40]


def _extract_texts(value):
    """Return the tokenized strings of `value`: texts and schemas, not IDs, signatures or files."""
    if isinstance(value, list):
        return [*_extract_texts(item) for item in value]
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else []
    if "name" in value and "description" in value:
        return [json.dumps({"type": "function", "function": value}, separators=(",", ":"))]
    for key in ("input", "args", "arguments"):
        if isinstance(value.get(key), dict):  # Tool call arguments are tokenized in full.
            value = {
                **value,
                key: json.dumps(value[key], ensure_ascii=False, separators=(",", ":")),
            }
    ignored_suffixes = (
        "id",
        "Id",
        "type",
        "role",
        "ignature",
        "encrypted_content",
        "data",
        "url",
        "bytes",
    )
    return _extract_texts(
        [item for key, item in value.items() if not key.endswith(ignored_suffixes)]
    )


@lru_cache(maxsize=4_096)
def _count_tokens(text):
    text_content = "\n".join(_extract_texts(json.loads(text)))
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text_content)) + 3


@cache
def _get_boto_session():
    import boto3

    return boto3.Session("none", "none", region_name="us-east-1")


class MockProvider:
    """An HTTP server that validates requests by the protocol `kind` and sends scripted replies.

    `token_scale` multiplies its token counts, to simulate a different tokenizer.
    """

    def __init__(self, kind, *, context_window=math.inf, token_scale=1.0):
        self.kind = kind
        self.protocol = (PROTOCOLS | _SPECIALIZED_PROTOCOLS)[kind]()
        self.max_request_bytes = self.protocol.max_request_bytes
        self.context_window = context_window
        self.token_scale = token_scale
        self.reasoning_tokens = 0
        """The number of hidden reasoning tokens in each response."""
        self.counts_prior_reasoning = True
        """Whether the reasoning of earlier turns counts as input."""
        self.file_tokens = {}
        """The token count of each file, keyed by a substring unique to its content block."""
        self.replies = []
        self.default_reply = "Done."
        self.requests = []
        self.rejections = []
        self.cache = None
        self.input_cost = 0
        self._server = TCPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def last_request(self):
        return self.requests[-1]

    def create_model(self, **options):
        url = f"http://127.0.0.1:{self._server.server_address[1]}"
        options = {"model": DEFAULT_MODELS.get(self.kind, "gpt-5.4"), **options}
        self.cache = self.cache or create_prompt_cache(options["model"])
        if self.kind in ("bedrock", "converse"):
            return self._create_bedrock_model(url, options)
        if self.kind == "ollama":
            from langchain_ollama import ChatOllama

            return ChatOllama(base_url=url, reasoning=True, **options)
        options = {"base_url": url, "api_key": "none", "max_retries": 0, **options}
        if self.kind == "claude":
            from langchain_anthropic import ChatAnthropic

            return ChatAnthropic(**{"max_tokens": 1_000, **options})
        if self.kind in ("gemini", "interactions"):
            from langchain_google_genai import ChatGoogleGenerativeAI

            return ChatGoogleGenerativeAI(
                use_interactions_api=self.kind == "interactions", vertexai=False, **options
            )
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(use_responses_api=self.kind == "responses", stream_usage=True, **options)

    def _create_bedrock_model(self, url, options):
        """Pass both clients with credentials and `url`, so that boto contacts no other host."""
        from botocore.config import Config
        from langchain_aws import ChatBedrock, ChatBedrockConverse

        config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy", proxies={})
        options |= {
            field: _get_boto_session().client(service, endpoint_url=url, config=config)
            for field, service in (("client", "bedrock-runtime"), ("bedrock_client", "bedrock"))
        }
        options |= {"region_name": "us-east-1", "endpoint_url": url, "max_tokens": 1_000}
        options |= {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        return (ChatBedrock if self.kind == "bedrock" else ChatBedrockConverse)(**options)

    def _count_part_tokens(self, items, texts):
        user_indexes = [index for index, item in enumerate(items) if _starts_user_turn(item)]
        last_user_index = max(user_indexes, default=0)
        token_counts = []
        for index, (item, text) in enumerate(zip(items, texts, strict=True)):
            size = round(self.token_scale * _count_tokens(text))
            size += sum(tokens for marker, tokens in self.file_tokens.items() if marker in text)
            if _has_reasoning(item) and (self.counts_prior_reasoning or index > last_user_index):
                size += self.reasoning_tokens
            token_counts.append(size)
        return token_counts

    def handle_request(self, body, betas, byte_count):
        protocol = self.protocol
        parts = protocol.get_read_parts(body)
        items = list(map(strip_breakpoints, parts))
        texts = [json.dumps(item, sort_keys=True) for item in items]
        token_counts = self._count_part_tokens(items, texts)
        breakpoint_indexes = [index for index, part in enumerate(parts) if find_breakpoints(part)]
        received = ReceivedRequest(
            body, items, protocol.get_tool_names(body), sum(token_counts), betas, breakpoint_indexes
        )
        try:
            self.check_request(received, byte_count)
        except RequestRejectedError as rejection:
            self.rejections.append((str(rejection), received))
            raise
        self.requests.append(received)
        received.cache_read_tokens, cache_write_tokens = self.cache.process_request(
            texts, token_counts, breakpoint_indexes
        )
        reply = self.replies.pop(0) if self.replies else self.default_reply
        reply = Reply(reply) if isinstance(reply, str) else reply
        if received.tokens > protocol.get_compaction_threshold(body):
            reply = replace(reply, summary=SERVER_SUMMARY)
        output = _count_tokens(json.dumps([reply.text, [call[1:] for call in reply.tool_calls]]))
        usage = Usage(
            received.tokens + reply.extra_tokens,
            received.cache_read_tokens,
            cache_write_tokens,
            output + self.reasoning_tokens,
            self.reasoning_tokens,
        )
        self.input_cost += self.cache.compute_cost(usage)
        return protocol.build_response(body, len(self.requests), reply, usage)

    def check_request(self, received, byte_count):
        if byte_count > self.max_request_bytes:
            raise RequestRejectedError("Request exceeds the maximum size", status=413)
        self.protocol.check_request(received.body)
        if len(set(received.tool_names)) < len(received.tool_names):
            raise RequestRejectedError("tool names must be unique")
        if received.tokens > self.context_window:
            raise self.protocol.make_overflow_error(received.tokens, self.context_window)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server.provider
        protocol = provider.protocol
        byte_count = int(self.headers["content-length"])
        body = self.rfile.read(byte_count)
        try:
            body = protocol.parse_request(json.loads(body), self.path)
            response = provider.handle_request(
                body, self.headers.get("anthropic-beta", ""), byte_count
            )
        except RequestRejectedError as rejection:
            return self._send_body(
                rejection.status,
                "application/json",
                json.dumps(protocol.format_error(rejection)).encode(),
            )
        if protocol.is_streaming(body, self.path):
            return self._send_body(200, *protocol.encode_stream(response))
        # The Bedrock `InvokeModel` client reads the usage from response headers.
        usage = response.get("usage", {})
        headers = {
            f"x-amzn-bedrock-{header}-token-count": usage.get(f"{name}_tokens", 0)
            for header, name in (
                ("input", "input"),
                ("output", "output"),
                ("cache-read-input", "cache_read_input"),
                ("cache-write-input", "cache_creation_input"),
            )
            if provider.kind == "bedrock"
        }
        return self._send_body(200, "application/json", json.dumps(response).encode(), headers)

    def _send_body(self, status, content_type, data, extra_headers=None):
        self.send_response(status)
        headers = {"content-type": content_type, "content-length": len(data)}
        headers |= extra_headers or {}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
