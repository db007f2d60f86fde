"""All servers fork their ranks from one daemon."""

import os
from unittest import mock

import pytest

from tests.integration.serve.utils import (
    TOOLS,
    build_llama,
)
from tests.utils.chat_models import (
    Reference,
    save_chat_checkpoint,
    save_word_tokenizer,
)
from tests.utils.daemon import run_daemon
from tests.utils.server import (
    MESSAGES,
)

TOOL_CALL = '<call>{"name":"w8","arguments":{"city":"w9"}}</call>'
RESPONSE_TEMPLATE = {
    "start_anchor": "w4",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


@pytest.fixture(scope="package", autouse=True)
def hide_gpus():
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        yield


@pytest.fixture(scope="package")
def daemon():
    with run_daemon() as status:
        yield status


@pytest.fixture(scope="package")
def llama_source(make_session_directory):
    """The first token of its reply to `MESSAGES` with `TOOLS` decodes to a tool call."""
    directory = save_chat_checkpoint(build_llama(), make_session_directory("chat"))
    reference = Reference(directory)
    (token_id,) = reference.generate_tokens(reference.encode_chat(MESSAGES, tools=TOOLS), 1)
    save_word_tokenizer(directory, {token_id: TOOL_CALL}, response_template=RESPONSE_TEMPLATE)
    return directory


@pytest.fixture(scope="package")
def llama_shards(llama_source, make_shards):
    return make_shards(llama_source, 2)


@pytest.fixture(scope="package")
def reference(llama_source):
    return Reference(llama_source)
