"""Very large Hub timeouts, which some mirrors recommend.

The Hub client reads them at import, so each test runs in a subprocess.
"""

import json
import shutil
from functools import partial

import pytest

from tests.utils.files import edit_config, get_part_path, read_directory

REMOTE_CODE = b"""
from transformers import LlamaConfig, PreTrainedTokenizerFast

class CustomConfig(LlamaConfig):
    base_model_tp_plan = dict(LlamaConfig.base_model_tp_plan)

class CustomTokenizer(PreTrainedTokenizerFast):
    def decode(self, *arguments, **options):
        return "from the custom tokenizer"
"""


@pytest.fixture
def run_cli(hub, run, monkeypatch, tmp_path):
    # Disable keep-alive, because the timeout overflows only when a connection is opened.
    monkeypatch.setattr(hub.RequestHandlerClass, "protocol_version", "HTTP/1.0")
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    return partial(run, "shardkit", HF_MODULES_CACHE=tmp_path / "code", **timeouts)


def test_large_timeout_works_for_hub_source(run_cli, hub, source, shards, tmp_path):
    hub.add("org/model", read_directory(source))
    run_cli("convert", "org/model", tmp_path / "out", "--tp=2")
    assert get_part_path(tmp_path / "out", 1).read_bytes() == get_part_path(shards, 1).read_bytes()


def test_large_timeout_works_for_remote_config_code(run_cli, hub, source, shards, tmp_path):
    hub.add("org/code", {"custom.py": REMOTE_CODE})
    edit_config(source, auto_map={"AutoConfig": "org/code--custom.CustomConfig"})
    run_cli("convert", source, tmp_path / "out", "--tp=2", "--trust-remote-code")
    assert get_part_path(tmp_path / "out", 1).read_bytes() == get_part_path(shards, 1).read_bytes()


def test_large_timeout_works_for_remote_tokenizer_code(
    run_cli, hub, checkpoint_with_tokenizer, make_shards, tmp_path
):
    hub.add("org/code", {"custom.py": REMOTE_CODE})
    source = shutil.copytree(checkpoint_with_tokenizer, tmp_path / "source")
    classes = {"AutoTokenizer": [None, "org/code--custom.CustomTokenizer"]}
    settings = {"tokenizer_class": "CustomTokenizer", "auto_map": classes}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    options = "--prompt=w1 w2", "--max-new-tokens=2", "--trust-remote-code"
    assert "from the custom tokenizer" in run_cli("generate", make_shards(source, 1), *options)
