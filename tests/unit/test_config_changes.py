"""The config differences that `reload` must consider."""

from shardkit.model.config_changes import iter_config_changes


def test_nested_changes_are_listed_by_path_without_metadata():
    old = {"text_config": {"pad_token_id": 0, "dtype": "float32"}, "id2label": {0: "no"}}
    new = {"text_config": {"pad_token_id": 5, "dtype": "float16"}, "id2label": {0: "yes"}}
    expected = {("text_config", "pad_token_id"): 5, ("id2label", "0"): "yes"}
    assert dict(iter_config_changes(old, new)) == expected


def test_dropout_rate_is_ignored_but_a_dropout_flag_is_not():
    old = {"attention_dropout": 0.0, "token_dropout": False}
    new = {"attention_dropout": 0.1, "token_dropout": True}
    assert dict(iter_config_changes(old, new)) == {("token_dropout",): True}
