"""Prompt files, chat templates, and batches that must equal their prompts one at a time."""

import json
from unittest import mock

import pytest
from transformers import AutoConfig

from shardkit import ShardkitError
from shardkit.model.chat_template import encode_chat
from shardkit.model.generation import get_context_length, load_tokenizer
from shardkit.model.token_generation import generate_tokens, is_padding_invariant, pad_prompts
from shardkit.serving.prompt_file import check_prompt_file, iter_prompts
from tests.utils.chat import CHAT_TEMPLATE, build_byte_tokenizer, create_message
from tests.utils.models import build_model, compute_logit_error, make_prompts
from tests.utils.tiny_configs import build_tiny_model

DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("trailing_newline_count", range(3))
def test_saved_file_equals_a_clean_one(bom, newline, trailing_newline_count, tmp_path):
    prompts = ["é", " a\x0cb\u2028c "]
    json_lines = [json.dumps(prompts[0]), json.dumps({"id": 1, "prompt": prompts[1]})]
    for name, (first, second) in {"a.txt": prompts, "a.jsonl": json_lines}.items():
        text = bom + newline.join([first, " ", second]) + newline * trailing_newline_count
        (tmp_path / name).write_bytes(text.encode())
        assert [line.prompt for line in iter_prompts(str(tmp_path / name))] == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\né".encode("latin-1"), "a.txt, line 2 is not UTF-8"),
        ("a.txt", "a".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.txt", b"\r\n", "has no prompts"),
        ("a.jsonl", b'"a"\n\nb', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}', "expected a string or"),
        ("missing.txt", None, "No such file"),
        ("", None, "Is a directory"),
    ],
)
def test_invalid_prompt_file_is_rejected(name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ShardkitError, match=message):
        check_prompt_file(str(tmp_path / name))


def test_string_content_reaches_a_template_that_expects_parts():
    parts = "{% for part in message.content %}{{ part.text }}{% endfor %}"
    tokenizer = build_byte_tokenizer(CHAT_TEMPLATE.replace("{{ message.content }}", parts))
    inputs = encode_chat(tokenizer, [create_message("é")])
    assert tokenizer.decode(inputs["input_ids"][0]) == "u:é</s>a:"


def test_template_error_is_reported():
    tokenizer = build_byte_tokenizer("{{ raise_exception('No system role') }}")
    with pytest.raises(ShardkitError, match=r"chat template.*No system role"):
        encode_chat(tokenizer, [create_message("a", "system")])


def test_tokenizer_takes_the_template_of_a_processor(tmp_path):
    build_byte_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    files = [path.name for path in tmp_path.iterdir()]
    assert load_tokenizer(tmp_path, files, trust_remote_code=False).chat_template == CHAT_TEMPLATE


def test_context_length_includes_yarn_scaling():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    configs = [
        AutoConfig.for_model("qwen2", max_position_embeddings=100, rope_parameters=rope),
        AutoConfig.for_model("gpt2", n_positions=100),
        AutoConfig.for_model("bloom"),
    ]
    assert list(map(get_context_length, configs)) == [400, 100, None]


@pytest.mark.parametrize(
    ("name", "config", "generation_settings", "call_count"),
    [
        *((name, {}, {}, 1) for name in ("llama", "gpt2", "bloom", "mistral", "t5", "bart")),
        ("llama", {}, {"repetition_penalty": 3.0, "pad_token_id": -1}, 1),
        ("llama", {}, {"min_length": 8}, 3),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 14}, {}, 3),
        ("whisper", {}, {}, 3),  # The decoder alone, which has a position table.
    ],
)
def test_batch_equals_its_prompts_alone(name, config, generation_settings, call_count):
    model = build_model(name, **config)
    vars(model.generation_config).update(generation_settings)
    prompts = [
        make_prompts([length], vocab_size=200 - length * index)
        for index, length in enumerate([9, 2, 5, 2])
    ]
    start = 1 if model.config.is_encoder_decoder else None

    def generate_alone(prompt):
        output = model.generate(**prompt, max_new_tokens=8)
        return output[0, start or prompt["input_ids"].shape[1] :].tolist()

    model.generation_config.eos_token_id = generate_alone(prompts[1])[2]
    expected = list(map(generate_alone, prompts))
    with mock.patch.object(model, "generate", wraps=model.generate) as generate:
        assert generate_tokens(model, None, prompts, {"max_new_tokens": 8}) == expected
    assert generate.call_count == call_count


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "jamba", "llama4_text", "minimax_m3_vl_text", "nemotron_h"]
)
def test_model_is_padded_only_if_its_logits_are_unchanged(model_type):
    model = build_tiny_model(model_type)
    prompts = [make_prompts([length], vocab_size=90) for length in (37, 6)]
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    padded, alone = (
        model.generate(**inputs, **settings).logits[-1][-1]
        for inputs in (pad_prompts(prompts, is_right_padded=False), prompts[-1])
    )
    assert is_padding_invariant(model) == (compute_logit_error(padded, alone) < 1e-4)
