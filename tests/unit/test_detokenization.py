"""`IncrementalDetokenizer` against `tokenizer.decode`, for each kind of decoder."""

from functools import cache
from itertools import batched
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from shardkit.model.detokenization import IncrementalDetokenizer

TEXT_FRAGMENTS = ["a", "do", " ", "\n", "é", "日本", "🙂", ".", "'", "n", "t", "s", "ve", "</s>"]


def index_tokens(tokens):
    return {token: index for index, token in enumerate(tokens)}


@cache
def build_tokenizer(kind):
    if kind == "python":
        return ByT5Tokenizer()
    if kind == "byte-level":
        # The merged token has the last byte of 日 and the first of 本.
        vocabulary = index_tokens([*sorted(pre_tokenizers.ByteLevel.alphabet()), "¥æ"])
        backend = Tokenizer(models.BPE(vocabulary, [("¥", "æ")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    elif kind == "byte-fallback":
        vocabulary = index_tokens([*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"])
        backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        tokens = ["<unk>", "▁", "▁do", "▁n", "▁'", "▁.", *"adonstve.'é"]
        backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", clean_up_tokenization_spaces=kind == "clean-up"
    )


def decode_in_chunks(tokenizer, token_ids, step=1, **options):
    detokenizer = IncrementalDetokenizer(tokenizer, **options)
    chunks = [detokenizer.add_tokens(batch) for batch in batched(token_ids, step)]
    return [*chunks, detokenizer.flush_text()]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback", "metaspace", "clean-up", "python"])
@given(
    fragments=st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=30),
    step=st.integers(1, 3),
    skip_special_tokens=st.booleans(),
)
@example(fragments=["' ' 've do n ' t"], step=1, skip_special_tokens=True)
def test_chunks_concatenate_to_the_decoded_text(kind, fragments, step, skip_special_tokens):
    tokenizer = build_tokenizer(kind)
    token_ids = tokenizer.encode("".join(fragments), add_special_tokens=False)
    chunks = decode_in_chunks(tokenizer, token_ids, step, skip_special_tokens=skip_special_tokens)
    assert "".join(chunks) == tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)


@given(token_ids=st.lists(st.integers(0, 257), max_size=30))
def test_invalid_utf8_matches_the_decoded_text(token_ids):
    tokenizer = build_tokenizer("byte-level")
    expected = tokenizer.decode(token_ids, skip_special_tokens=True)
    assert "".join(decode_in_chunks(tokenizer, token_ids)) == expected


def test_character_is_returned_with_its_last_byte():
    tokenizer = build_tokenizer("byte-level")
    chunks = decode_in_chunks(tokenizer, tokenizer.encode("a日本🙂")[:-1])
    assert chunks == ["a", "", "", "日", "", "本", "", "", "", "\ufffd"]


def test_decoded_window_is_bounded():
    tokenizer = build_tokenizer("byte-level")
    token_ids = tokenizer.encode("a 日本🙂" * 100)
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        decode_in_chunks(tokenizer, token_ids)
    assert max(len(call.args[0]) for call in decode.call_args_list) < 16
