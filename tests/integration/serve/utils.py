"""The tiny model, requests and assertions that the tests of `serve` share."""

from concurrent.futures import ThreadPoolExecutor

from tests.utils.chat_models import (
    create_messages,
)
from tests.utils.models import build_model
from tests.utils.server import (
    get_reply,
)

API_KEY = "sk-7f3a91"
CONTEXT_LENGTH = 60_000

TOOLS = [{"type": "function", "function": {"name": "w8", "parameters": {"type": "object"}}}]


def build_llama():
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": CONTEXT_LENGTH}
    return build_model("llama", **sizes)


def create_image_message(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "w5"}]
    return create_messages(parts)


def get_concurrent_replies(server, conversations, **options):
    """Every second request is streamed."""
    with ThreadPoolExecutor(len(conversations)) as threads:
        futures = [
            threads.submit(get_reply, server, messages, stream=index % 2 == 1, **options)
            for index, messages in enumerate(conversations)
        ]
    return [future.result() for future in futures]


def assert_replies_match(server, reference, count=6):
    texts = [" ".join(f"w{10 + word}" for word in range(1 + 5 * index)) for index in range(count)]
    conversations = list(map(create_messages, texts))
    expected = [reference.generate_reply(messages, 12) for messages in conversations]
    assert get_concurrent_replies(server, conversations) == expected
