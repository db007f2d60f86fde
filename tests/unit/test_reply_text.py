"""From a sequence's tokens to the text, token bytes and tool calls of a choice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Config

from shardkit.model.token_bytes import create_token_bytes_getter
from shardkit.model.tool_calls import create_tool_call_parser
from shardkit.runtime.batching.sequence import SampledToken, Sequence
from shardkit.serving.http.schemas import CompletionBody
from shardkit.serving.http.worker.choice_decoder import ChoiceDecoder
from shardkit.serving.http.worker.stop_strings import StopStringFilter

TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def create_byte_level_tokenizer():
    vocabulary = {text: i for i, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def create_sentencepiece_tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    return LlamaTokenizer({token: i for i, token in enumerate(tokens)}, merges=[("▁", "a")])


def decode_choice(tokenizer, prompt_ids, token_ids, parse_tool_calls=None, **fields):
    sequence = Sequence(
        sequence_id="",
        prompt_ids=prompt_ids,
        max_new_tokens=len(token_ids),
        eos_token_ids=frozenset([tokenizer.eos_token_id]),
    )
    decoder = ChoiceDecoder(
        CompletionBody(prompt="unused", **fields).create_request(""),
        0,
        sequence,
        tokenizer,
        get_token_bytes=create_token_bytes_getter(tokenizer),
        parse_tool_calls=parse_tool_calls,
        continues_prompt=parse_tool_calls is None,
    )
    deltas = []
    for token_id in token_ids:
        sequence.token_ids.append(token_id)
        deltas.append(decoder.decode_token(SampledToken(token_id, -1.0)))
        if deltas[-1].finish_reason:
            break
    return deltas


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stop_filter_returns_the_text_before_the_first_match(chunks, stop_strings):
    stop_filter = StopStringFilter(stop_strings)
    text = ""
    output = ""
    for index, chunk in enumerate(chunks):
        text += chunk
        output += stop_filter.add_text(chunk, is_last=index == len(chunks) - 1)
        assert stop_filter.has_matched == any(stop in text for stop in stop_strings)
        if stop_filter.has_matched:
            break
    assert output == min([text, *(text.partition(stop)[0] for stop in stop_strings)], key=len)


@pytest.mark.parametrize("create", [create_byte_level_tokenizer, create_sentencepiece_tokenizer])
@pytest.mark.parametrize("prompt", ["a", "a 語", "a 日本語", "a 😀\n"])
@pytest.mark.parametrize("text", [" a é😀 a", "\n語 a"])
def test_completion_keeps_its_leading_space_and_its_bytes(create, prompt, text):
    tokenizer = create()
    prompt_ids = tokenizer.encode(prompt)
    deltas = decode_choice(
        tokenizer, prompt_ids, tokenizer.encode(prompt + text)[len(prompt_ids) :]
    )
    assert "".join(delta.text for delta in deltas) == text
    assert b"".join(delta.logprobs[0].token for delta in deltas) == text.encode()


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", ("a\n", "stop")),
        ("\n<|im_start|>user", ("a", "stop")),
        ("absent", ("a\nuser b", "length")),
    ],
)
def test_stop_string_matches_a_special_token(stop, expected):
    tokenizer = create_byte_level_tokenizer()
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    deltas = decode_choice(tokenizer, [70], tokenizer.encode("a\n<|im_start|>user b"), stop=stop)
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Wait.\n{CALL}\n{CALL}", ("Wait.", 2, "tool_calls")),
        ("No call.", ("No call.", 0, "stop")),
        (CALL.replace("}}", ""), (CALL.replace("}}", ""), 0, "stop")),
    ],
)
def test_tool_calls_in_a_format_that_transformers_knows(reply, expected):
    tokenizer = create_byte_level_tokenizer()
    prompt_ids = tokenizer.encode("<|im_start|>assistant\n")
    assert create_tool_call_parser(tokenizer, LlamaConfig(), prompt_ids, TOOLS) is None
    parser = create_tool_call_parser(tokenizer, Qwen2Config(), prompt_ids, TOOLS)
    *others, last = decode_choice(
        tokenizer, prompt_ids, tokenizer.encode(f"{reply}<|im_end|>"), parser
    )
    assert not any(delta.text for delta in others)
    assert (last.text, len(last.tool_calls), last.finish_reason) == expected
    assert set(last.tool_calls) <= {("get_weather", '{"city": "Oslo"}')}
