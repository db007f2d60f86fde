"""Rejecting a request takes no more work than accepting the largest valid one."""

import json
from unittest import mock

import pytest
from transformers import AutoTokenizer

from shardkit.serving.http.protocol import ApiError
from shardkit.serving.http.schemas import ChatBody, CompletionBody, parse_body
from shardkit.serving.http.worker.request_encoder import RequestEncoder
from shardkit.serving.model_location import ModelLocation
from tests.utils.chat_models import create_messages, save_word_tokenizer
from tests.utils.models import build_model


def parse_fields(fields):
    schema = CompletionBody if "prompt" in fields else ChatBody
    return parse_body(schema, json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("fields", "expected_parameter"),
    [
        ({"prompt": [5] * 3000 + [-100] * 3000}, "prompt.3000"),
        ({"prompt": [[5], [5.5] * 3000]}, "prompt.1.0"),
        ({"prompt": ["w5", None] * 3000}, "prompt.1"),
        ({"messages": [{"role": "human"}] * 3000}, "messages.0.role"),
    ],
)
def test_only_the_first_invalid_item_of_a_list_is_reported(fields, expected_parameter):
    with pytest.raises(ApiError) as caught:
        parse_fields(fields)
    assert caught.value.parameter == expected_parameter
    assert caught.value.message.count(": Input should") == 1


def test_body_may_start_with_a_byte_order_mark():
    assert parse_body(CompletionBody, '{"prompt": "é"}'.encode("utf-8-sig")).prompt == "é"


@pytest.fixture
def encode_text(tmp_path):
    save_word_tokenizer(tmp_path)
    names = [path.name for path in tmp_path.iterdir()]
    location = ModelLocation(location="", directory=tmp_path, auxiliary_files=names, tp=1)
    encoder = RequestEncoder(location, trust_remote_code=False)
    model = build_model("llama")

    def encode(text, *, is_chat, context_length):
        fields = {"messages": create_messages(text)} if is_chat else {"prompt": text}
        request = parse_fields(fields | {"max_tokens": 1}).create_request("")
        return encoder.encode_request(request, model, context_length)

    return encode


@pytest.mark.parametrize("is_chat", [False, True])
def test_oversized_prompt_is_not_tokenized_to_its_end(is_chat, encode_text, tmp_path):
    tokenizer_class = type(AutoTokenizer.from_pretrained(tmp_path))
    with (
        mock.patch.object(
            tokenizer_class, "__call__", autospec=True, side_effect=tokenizer_class.__call__
        ) as tokenize,
        pytest.raises(ApiError, match="context length of 256") as caught,
    ):
        encode_text("w5 " * 100_000, is_chat=is_chat, context_length=256)
    assert caught.value.code == "context_length_exceeded"
    assert 0 < sum(len(call.args[1]) for call in tokenize.call_args_list) < 100_000


def test_long_prompt_that_just_fits_is_accepted(encode_text):
    request = encode_text("w100 " * 50_000, is_chat=False, context_length=50_001)
    assert request.prompt_token_count == 50_000
