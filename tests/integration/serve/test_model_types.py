"""One server for each type of model, against transformers."""

import base64
import io

import openai
import pytest
import transformers
from huggingface_hub import snapshot_download
from PIL import ExifTags, Image

import shardkit
from tests.distributed.test_multimodal import llava_checkpoint  # noqa: F401
from tests.integration.serve.utils import (
    TOOLS,
    assert_replies_match,
    create_image_message,
    get_concurrent_replies,
)
from tests.utils.chat_models import (
    Reference,
    create_messages,
    save_chat_checkpoint,
    save_word_tokenizer,
)
from tests.utils.models import build_model
from tests.utils.server import (
    open_long_stream,
    run_server,
    send_chat,
)


@pytest.mark.parametrize(("name", "tp"), [("bloom", 2), ("mixtral", 2), ("t5", 1)])
def test_other_models_match_transformers(name, tp, daemon, make_shards, tmp_path):
    source = save_chat_checkpoint(build_model(name), tmp_path)
    reference = Reference(source)
    # The end-of-sequence token is the third of one reply.
    eos_token_id = reference.generate_tokens(reference.encode_chat(create_messages("w10")), 3)[-1]
    reference.model.generation_config.eos_token_id = eos_token_id
    reference.model.generation_config.save_pretrained(source)
    save_word_tokenizer(source, eos_token=f"w{eos_token_id}")
    options = ["--drain-timeout=0", "--context-length=50000"]
    with run_server(make_shards(source, tp), *options) as server:
        assert ("padded batches" in server.log) == (name != "mixtral")
        open_long_stream(server, extra_body={"ignore_eos": True}, logprobs=True).close()
        assert_replies_match(server, Reference(source))
        assert send_chat(server, create_messages("w10")).choices[0].finish_reason == "stop"
        stream = open_long_stream(server, extra_body={"ignore_eos": True}, logprobs=True)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(120) == 0


def test_int8_shards_match_their_dequantized_weights(daemon, llama_source, tmp_path):
    shardkit.convert(llama_source, tmp_path / "shards", 2, quantize="int8")
    shardkit.convert(tmp_path / "shards", tmp_path / "dequantized", 1, dequantize=True)
    shardkit.merge(tmp_path / "dequantized", tmp_path / "merged")
    with run_server(tmp_path / "shards", "--context-length=512") as server:
        assert "padded batches" not in server.log
        assert_replies_match(server, Reference(tmp_path / "merged"))


def encode_image(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_image_model_matches_transformers(daemon, llava_checkpoint, make_shards):  # noqa: F811
    reference = Reference(llava_checkpoint)
    processor = transformers.AutoProcessor.from_pretrained(llava_checkpoint)
    images = [Image.new("RGB", (20, 24), color) for color in ("red", "blue")]
    images[1].paste("yellow", (0, 0, 20, 12))
    expected = []
    for image in [*images, None]:
        inputs = processor(text="<image> w5 w9" if image else "w5 w9", images=image)
        output = reference.model.generate(**inputs.convert_to_tensors("pt"), max_new_tokens=12)
        expected.append(processor.decode(output[0, -12:], skip_special_tokens=True))
    assert len(set(expected)) == 3
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # The file holds the image upside down.
    urls = [encode_image(images[0]), encode_image(images[1].rotate(180), exif=exif)]
    conversations = list(map(create_image_message, urls))
    with run_server(make_shards(llava_checkpoint, 2)) as server:
        extra_placeholder = create_image_message(encode_image(images[0]))
        extra_placeholder[0]["content"][1]["text"] = "<image>"
        for messages, expected_text in [
            (extra_placeholder, "image"),
            (create_image_message("data:image/png;base64,AAAA"), "Cannot read an image"),
            (create_image_message(encode_image(Image.new("1", (8000, 8000)))), "50,000,000 pixels"),
        ]:
            with pytest.raises(openai.BadRequestError, match=expected_text):
                send_chat(server, messages)
        assert get_concurrent_replies(server, [*conversations, create_messages("w5")]) == expected


SMOLLM_PROMPTS = [
    "Repeat: 日本語",
    "😀🎉🚀",
    "Привет, мир!",
    "Say 'thank you' in Japanese.",  # Its reply is cut off inside a character.
    *(f"What is {number} plus {number + 3}?" for number in range(4)),
    *(f"Name one {thing}." for thing in ("color", "planet", "river", "fruit", "metal", "bird")),
    "Say hi.",
    "Count to five.",
]


@pytest.mark.hub
@pytest.mark.slow
def test_real_model_matches_transformers(daemon, tmp_path):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    shardkit.convert(source, tmp_path / "shards", 2, dtype="float32")
    reference = Reference(source)
    conversations = [
        [{"role": "system", "content": "Be brief."}, *create_messages(text)]
        for text in SMOLLM_PROMPTS
    ]
    reference.tokenizer.padding_side = "left"
    inputs = reference.tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = reference.model.generate(**inputs, max_new_tokens=12)[:, -12:]
    expected = reference.tokenizer.decode(output, skip_special_tokens=True)
    assert all(not text.isascii() for text in expected[:4])
    with run_server(tmp_path / "shards", "--cache-tokens=4096") as server:
        assert get_concurrent_replies(server, conversations) == expected
        choice = send_chat(server, conversations[1], logprobs=True).choices[0]
        token_bytes = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert token_bytes.decode(errors="replace") == choice.message.content == expected[1]
        with pytest.raises(openai.BadRequestError, match="chat template does not use them"):
            send_chat(server, tools=TOOLS)
