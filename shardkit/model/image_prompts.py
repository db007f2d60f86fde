"""Encoding prompts that refer to images, with the checkpoint's own processor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import transformers
from transformers.utils import is_torchvision_available

from shardkit.errors import ShardkitError, wrap_errors
from shardkit.model.chat_template import encode_chat
from shardkit.model.generation import Prompt
from shardkit.storage.hub.timeouts import cap_timeouts

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import ProcessorMixin


def encode_image_prompts(
    directory: Path, prompts: Sequence[str], image_paths: Sequence[str], *, trust_remote_code: bool
) -> list[Prompt]:
    """Return the model inputs for each of `prompts`, which all refer to the same images."""
    images = [_read_image(path) for path in image_paths]
    processor = load_processor(directory, trust_remote_code=trust_remote_code)
    # A processor and its chat template can raise anything.
    with wrap_errors("Cannot encode the prompt and its images", Exception):
        return [_encode_prompt(processor, prompt, images) for prompt in prompts]


def _read_image(path: str) -> "Image":
    from PIL import Image

    with (
        wrap_errors(f"Cannot read the image {path}", OSError, Image.DecompressionBombError),
        Image.open(path) as image,
    ):
        return convert_to_upright_rgb(image)


def convert_to_upright_rgb(image: "Image") -> "Image":
    """Rotate `image` as its EXIF data specifies. A processor does that only for a path or URL."""
    from transformers.image_utils import load_image

    return load_image(image)


def load_processor(directory: Path, *, trust_remote_code: bool) -> "ProcessorMixin":
    if trust_remote_code:
        cap_timeouts()
    context = "Cannot load the processor that `image` needs"
    if not is_torchvision_available():
        context += " (some processors need `pip install torchvision`)"
    with wrap_errors(context, Exception), _substitute_video_processor() as arguments:
        processor = transformers.AutoProcessor.from_pretrained(
            directory, trust_remote_code=trust_remote_code, **arguments
        )
    if not hasattr(processor, "image_processor"):
        raise ShardkitError(
            "The shards have no image processor. Omit `image`, or convert an image-text "
            "checkpoint without --text-only."
        )
    return processor


@contextmanager
def _substitute_video_processor() -> Iterator[dict[str, Any]]:
    """Yield the arguments that load a processor without torchvision, if that is not installed.

    Many processors include a video processor, which needs torchvision although images do not.
    """
    if is_torchvision_available():
        yield {}
        return
    from transformers.processing_utils import MODALITY_TO_BASE_CLASS_MAPPING
    from transformers.video_processing_utils import VideoProcessorMixin

    # Without torchvision, transformers fails to look up the class that it checks the argument for.
    with mock.patch.dict(MODALITY_TO_BASE_CLASS_MAPPING, video_processor="BaseImageProcessor"):
        yield {"video_processor": VideoProcessorMixin(num_frames=None, fps=None)}


def _encode_prompt(processor: "ProcessorMixin", prompt: str, images: list["Image"]) -> Prompt:
    """A prompt that contains the image placeholder is formatted already. So is any prompt of a
    processor without a chat template."""
    placeholders = [getattr(processor, name, None) for name in ("image_token", "boi_token")]
    if not processor.chat_template or any(str(each) in prompt for each in placeholders if each):
        return dict(processor(text=[prompt], images=[images], return_tensors="pt"))
    content = [{"type": "image", "image": image} for image in images]
    message = {"role": "user", "content": [*content, {"type": "text", "text": prompt}]}
    return encode_chat(processor, [message])
