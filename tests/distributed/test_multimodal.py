"""Multimodal models on real ranks."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode

import shardkit
from shardkit import ShardkitError
from shardkit.model.image_prompts import encode_image_prompts
from shardkit.runtime.parallel.input_check import compute_fingerprint
from tests.utils.models import load_reference_model, make_prompts
from tests.utils.multimodal_inputs import make_multimodal_inputs
from tests.utils.reference import (
    assert_matches_reference,
    compare_models,
    get_error_message,
    run_model,
)
from tests.utils.tiny_multimodal import IMAGE_SIZE, PATCH_SIZE, build_multimodal_model
from tools import sweep

CHAT_TEMPLATE = (
    "{% for item in messages[0].content %}{{ item.text or '<image>' }} {% endfor %}"
    "{% if add_generation_prompt %}w9{% endif %}"
)
EXIF_ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def llava_checkpoint(make_session_directory):
    """A checkpoint with a processor, whose tokenizer has the tokens w0 to w210 and <image>."""
    directory = make_session_directory("llava")
    model = build_multimodal_model("llava")
    model.save_pretrained(directory)
    tokens = [f"w{index}" for index in range(211)]
    tokens[model.config.image_token_id] = "<image>"
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens={"image_token": "<image>"}
    )
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=IMAGE_SIZE, crop_size=IMAGE_SIZE),
        tokenizer,
        patch_size=PATCH_SIZE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
    return directory


@pytest.fixture
def image_path(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    return tmp_path / "image.png"


@pytest.mark.parametrize(
    "model_type", ["gemma3", "qwen3_vl", pytest.param("qwen2_audio", marks=pytest.mark.slow)]
)
def test_multimodal_model_matches_reference(model_type, ranks, tmp_path):
    result = sweep.check(model_type, ranks, tmp_path)
    assert result.status == "passed", result.reason
    assert result.modality != "text"


def compare_with_inputs(source, inputs):
    engine = shardkit.load(source, device="cpu")
    reference = load_reference_model(source)
    assert type(engine.module) is type(reference)
    return compare_models(engine, reference, inputs, 3)


def test_unconverted_checkpoint_loads_as_its_own_class(llava_checkpoint, ranks):
    inputs = make_multimodal_inputs(load_reference_model(llava_checkpoint))
    results = ranks(2).run(compare_with_inputs, llava_checkpoint, inputs)
    assert_matches_reference(results)


def test_text_only_shards_match_the_multimodal_model(llava_checkpoint, ranks, tmp_path):
    shardkit.convert(llava_checkpoint, tmp_path, 2, text_only=True)
    results = ranks(2).run(compare_on_text, llava_checkpoint, tmp_path)
    assert_matches_reference(results)


def compare_on_text(source, shards):
    engine = shardkit.load(shards, device="cpu")
    assert type(engine.module) is transformers.LlamaForCausalLM
    inputs = make_prompts([9, 4], vocab_size=100)
    return compare_models(engine, load_reference_model(source), inputs, 3)


def call_with_mismatched_images(shards, inputs):
    engine = shardkit.load(shards, device="cpu")
    pixels = inputs["pixel_values"].clone()
    pixels[-1, -1, -1, -1] += dist.get_rank() * 1e-3
    features = engine.module.get_image_features(inputs.pop("pixel_values"))
    features.pooler_output[0][0, 0] += dist.get_rank()
    return (
        get_error_message(engine, **inputs, pixel_values=pixels),
        get_error_message(engine.generate, **inputs, pixel_values=pixels, max_new_tokens=1),
        get_error_message(engine, **inputs, mm_encoder_outputs={"image": features}),
    )


def test_mismatched_images_are_rejected(llava_checkpoint, make_shards, ranks):
    inputs = make_multimodal_inputs(load_reference_model(llava_checkpoint))
    shards = make_shards(llava_checkpoint, 2)
    for forward, generate, encoded in ranks(2).run(call_with_mismatched_images, shards, inputs):
        assert "forward() with different values for pixel_values." in forward
        assert "generate() with different values for pixel_values." in generate
        assert "different values for mm_encoder_outputs.image.pooler_output.0." in encoded


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_pixels_are_hashed_on_their_device(dtype):
    class RejectHostCopy(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            assert "device" not in (kwargs or {}), function
            return function(*args, **kwargs or {})

    pixels = (torch.rand(1, 3, 16, 16, generator=torch.manual_seed(0)) * 255).to(dtype)
    with RejectHostCopy():
        fingerprint = compute_fingerprint(pixels)
    assert fingerprint == compute_fingerprint(pixels.to(memory_format=torch.channels_last))
    assert fingerprint != compute_fingerprint(pixels.flip(-1))


def call_with_inputs_embeds(shards):
    engine = shardkit.load(shards, device="cpu")
    inputs_embeds = engine.module.get_input_embeddings()(torch.tensor([[3, 4]]))
    return get_error_message(engine, inputs_embeds=inputs_embeds)


@pytest.mark.parametrize("model_type", ["gemma4", "qwen4_exp"])
def test_search_of_sharded_embedding_is_rejected(model_type, make_shards, ranks, tmp_path):
    build_multimodal_model(model_type).save_pretrained(tmp_path)
    for message in ranks(2).run(call_with_inputs_embeds, make_shards(tmp_path, 2)):
        assert "from inputs_embeds with tp_size=2. Pass input_ids" in message


def encode_chat(source, prompt, image_path):
    content = [{"type": "image", "path": str(image_path)}, {"type": "text", "text": prompt}]
    return transformers.AutoProcessor.from_pretrained(source).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def test_generate_with_image_matches_reference(llava_checkpoint, make_shards, image_path):
    inputs = encode_chat(llava_checkpoint, "w5 w6", image_path)
    expected = load_reference_model(llava_checkpoint).generate(**inputs, max_new_tokens=5)
    prompts = ["w5 w6", "<image> w5 w6 w9"]
    shards = make_shards(llava_checkpoint, 1)
    for result in shardkit.generate(shards, prompts, image=image_path, max_new_tokens=5):
        assert result.token_ids == expected[0, -5:].tolist()


def test_images_do_not_need_the_video_processor(llava_checkpoint, image_path, tmp_path):
    """Video processors need torchvision, which is not a dependency."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llava_checkpoint)
    tokenizer.save_pretrained(tmp_path)
    transformers.AutoConfig.for_model("qwen3_vl").save_pretrained(tmp_path)
    settings = {"processor_class": "Qwen3VLProcessor", "patch_size": PATCH_SIZE}
    for name, types in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (tmp_path / name).write_text(json.dumps(settings | types))
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (inputs,) = encode_image_prompts(tmp_path, ["w5"], [image_path], trust_remote_code=False)
    placeholder_count = (inputs["input_ids"] == tokenizer.image_token_id).sum()
    assert len(inputs["pixel_values"]) == inputs["image_grid_thw"].prod() == 4 * placeholder_count


def test_image_is_rotated_by_its_exif_orientation(llava_checkpoint, image_path, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 3
    with Image.open(image_path) as image:
        image.rotate(180).convert("RGBA").save(tmp_path / "rotated.png", exif=exif)
    (actual,), (expected,) = (
        encode_image_prompts(llava_checkpoint, ["w5"], [str(path)], trust_remote_code=False)
        for path in (tmp_path / "rotated.png", image_path)
    )
    torch.testing.assert_close(actual, expected)


def test_invalid_image_arguments_are_rejected(
    llava_checkpoint, checkpoint_with_tokenizer, image_path
):
    with pytest.raises(ShardkitError, match=r"missing\.png', expected the path of an image file"):
        shardkit.generate(llava_checkpoint, "w5", image="missing.png")
    with pytest.raises(ShardkitError, match="have no image processor"):
        encode_image_prompts(
            checkpoint_with_tokenizer, ["w5"], [image_path], trust_remote_code=False
        )
    image_path.write_bytes(image_path.read_bytes()[:100])
    with pytest.raises(ShardkitError, match=r"Cannot read the image .*image\.png"):
        encode_image_prompts(llava_checkpoint, ["w5"], [image_path], trust_remote_code=False)


@pytest.mark.hub
@pytest.mark.slow
def test_real_smolvlm_matches_reference(ranks, tmp_path):
    snapshot = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    source = shutil.copytree(snapshot, tmp_path / "source")
    # By default an image becomes 17 tiles, which take minutes on a CPU.
    path = source / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
    shards = tmp_path / "shards"
    shardkit.convert(source, shards, 2, dtype="float32")

    prompt = "What is in this image?"
    image_path = tmp_path / "circle.png"
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    image.save(image_path)
    inputs = dict(encode_chat(source, prompt, image_path))
    expected = run_model(load_reference_model(source), inputs, sweep.NEW_TOKENS)
    torch.save((inputs, expected), tmp_path / "reference.pt")
    results = ranks(2).run(sweep.compare_on_rank, shards, tmp_path / "reference.pt")
    print("logit error:", max(result["error"] for result in results))
    assert_matches_reference(results)

    options = ["--prompt", prompt, "--image", image_path, "--json"]
    options.append(f"--max-new-tokens={sweep.NEW_TOKENS}")
    command = [sys.executable, "-m", "shardkit", "generate", shards, *options]
    generation = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(generation["text"])
    assert generation["token_ids"] == expected["tokens"][0][-sweep.NEW_TOKENS :]
