"""How the tokenizer, processor and config files of an adapter combine with the base's."""

import json
import shutil

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import shardkit
from shardkit import ShardkitError
from tests.utils.adapters import save_adapter


@pytest.fixture
def base(checkpoint_with_tokenizer, tmp_path):
    return shutil.copytree(checkpoint_with_tokenizer, tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    save_adapter(base, tmp_path / "adapter")
    return tmp_path / "adapter"


def list_chat_templates(adapter, output_directory):
    shardkit.convert(adapter, output_directory, 2)
    return [path.name for path in output_directory.glob("chat_template.*")]


def test_processor_template_is_replaced_only_by_a_template(base, adapter, tmp_path):
    (base / "chat_template.json").write_text('{"chat_template": "base"}')
    AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    assert list_chat_templates(adapter, tmp_path / "kept") == ["chat_template.json"]
    (adapter / "chat_template.jinja").write_text("adapter")
    assert list_chat_templates(adapter, tmp_path / "replaced") == ["chat_template.jinja"]


def test_processor_setting_that_the_base_would_override_is_rejected(base, adapter, tmp_path):
    settings = {"do_image_splitting": True, "do_resize": True}
    (base / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (adapter / "preprocessor_config.json").write_text(json.dumps(settings))
    shardkit.convert(adapter, tmp_path / "equal", 2)
    changed_settings = settings | {"do_image_splitting": False}
    (adapter / "preprocessor_config.json").write_text(json.dumps(changed_settings))
    with pytest.raises(ShardkitError, match="differs in do_image_splitting from"):
        shardkit.convert(adapter, tmp_path / "different", 2)


def test_tokenizer_larger_than_the_embedding_is_reported(base, adapter, tmp_path, caplog):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained(adapter)
    shardkit.convert(adapter, tmp_path / "equal", 2)
    assert "save_embedding_layers" not in caplog.text
    tokenizer.add_tokens(["added"])
    tokenizer.save_pretrained(adapter)
    shardkit.convert(adapter, tmp_path / "larger", 2)
    assert "212 tokens, but vocab_size=211" in caplog.text


def test_classifier_takes_its_labels_and_pad_token_from_the_adapter(base, tmp_path):
    labels = {0: "negative", 1: "neutral", 2: "positive"}
    model = AutoModelForSequenceClassification.from_pretrained(
        base, id2label=labels, pad_token_id=7
    )
    save_adapter(base, tmp_path / "adapter", model=model, task_type="SEQ_CLS")
    model.config.save_pretrained(tmp_path / "adapter")
    shardkit.convert(tmp_path / "adapter", tmp_path / "out", 2)
    shardkit.verify(tmp_path / "out", against=tmp_path / "adapter")
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.id2label, config.pad_token_id) == (labels, 7)
