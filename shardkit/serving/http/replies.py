"""Formatting a generation as a response body, or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from shardkit.serving.http.dispatcher import OpenRequest
from shardkit.serving.http.protocol import ApiError, ChoiceDelta, TokenLogprob

type JsonObject = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def format_api_error(error: ApiError) -> JsonObject:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": _ERROR_TYPES.get(error.status, default_type),
            "param": error.parameter,
            "code": error.code,
        }
    }


class Reply(ABC):
    """The reply to one request that the ranks have accepted."""

    id_prefix: str
    body_type: str
    chunk_type: str

    def __init__(self, request: OpenRequest, model_name: str, *, has_logprobs: bool) -> None:
        self._request = request
        self._has_logprobs = has_logprobs
        self._header = {"id": request.request_id, "created": int(time.time()), "model": model_name}
        self._token_count = 0

    async def collect_body(self) -> JsonObject:
        deltas: list[list[ChoiceDelta]] = [[] for _ in range(self._request.choice_count)]
        async for delta in self._request.iter_deltas():
            self._token_count += delta.token_count
            deltas[delta.index].append(delta)
        choices = [self._format_choice(_merge_deltas(each), is_chunk=False) for each in deltas]
        usage = self._format_usage()
        return self._header | {"object": self.body_type, "choices": choices, "usage": usage}

    async def iter_events(self, *, include_usage: bool) -> AsyncIterator[str]:
        header = self._header | {"object": self.chunk_type}
        if include_usage:
            header["usage"] = None
        try:
            async for delta in self._request.iter_deltas():
                self._token_count += delta.token_count
                if delta.text or delta.logprobs or delta.finish_reason:
                    choice = self._format_choice(delta, is_chunk=True)
                    yield _format_event(header | {"choices": [choice]})
            if include_usage:
                yield _format_event(header | {"choices": [], "usage": self._format_usage()})
        except ApiError as error:
            yield _format_event(format_api_error(error))
        yield "data: [DONE]\n\n"

    def _format_usage(self) -> JsonObject:
        prompt_token_count = self._request.prompt_token_count
        return {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": self._token_count,
            "total_tokens": prompt_token_count + self._token_count,
        }

    def _format_choice(self, delta: ChoiceDelta, *, is_chunk: bool) -> JsonObject:
        return {
            "index": delta.index,
            **self._format_content(delta, is_chunk=is_chunk),
            "logprobs": self._format_logprobs(delta) if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    @abstractmethod
    def _format_content(self, delta: ChoiceDelta, *, is_chunk: bool) -> JsonObject: ...

    @abstractmethod
    def _format_logprobs(self, delta: ChoiceDelta) -> JsonObject: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    body_type = "text_completion"
    chunk_type = "text_completion"

    def __init__(self, request: OpenRequest, model_name: str, *, has_logprobs: bool) -> None:
        super().__init__(request, model_name, has_logprobs=has_logprobs)
        self._text_lengths: Counter[int] = Counter()

    def _format_content(self, delta: ChoiceDelta, *, is_chunk: bool) -> JsonObject:
        return {"text": delta.text}

    def _format_logprobs(self, delta: ChoiceDelta) -> JsonObject:
        offsets = []
        for entry in delta.logprobs:
            offsets.append(self._text_lengths[delta.index])
            # In UTF-8, each character has one byte that is not of the form 10xxxxxx.
            self._text_lengths[delta.index] += sum(byte >> 6 != 2 for byte in entry.token)
        return {
            "tokens": [_format_token(entry.token) for entry in delta.logprobs],
            "token_logprobs": [entry.logprob for entry in delta.logprobs],
            "top_logprobs": [
                {_format_token(each.token): each.logprob for each in (*entry.alternatives, entry)}
                for entry in delta.logprobs
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    body_type = "chat.completion"
    chunk_type = "chat.completion.chunk"

    def __init__(self, request: OpenRequest, model_name: str, *, has_logprobs: bool) -> None:
        super().__init__(request, model_name, has_logprobs=has_logprobs)
        self._started_indices: set[int] = set()

    def _format_content(self, delta: ChoiceDelta, *, is_chunk: bool) -> JsonObject:
        message: JsonObject = {"content": delta.text}
        if delta.index not in self._started_indices:
            self._started_indices.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [
                {
                    **({"index": index} if is_chunk else {}),
                    # Mistral's templates require nine letters or digits.
                    "id": uuid.uuid4().hex[:9],
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for index, (name, arguments) in enumerate(delta.tool_calls)
            ]
        return {"delta" if is_chunk else "message": message}

    def _format_logprobs(self, delta: ChoiceDelta) -> JsonObject:
        content = [
            _format_entry(entry) | {"top_logprobs": list(map(_format_entry, entry.alternatives))}
            for entry in delta.logprobs
        ]
        return {"content": content}


def _format_entry(entry: TokenLogprob) -> JsonObject:
    return {"token": _format_token(entry.token), "logprob": entry.logprob, "bytes": [*entry.token]}


def _format_token(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def _format_event(content: JsonObject) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def _merge_deltas(deltas: list[ChoiceDelta]) -> ChoiceDelta:
    """Only the last delta of a choice has the other fields."""
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
    )
