"""`verify`: checksums, and comparison with a source."""

import re
import shutil

import pytest

import shardkit
from shardkit import ShardkitError
from tests.utils.files import edit_config, edit_manifest, edit_weights, flip_byte, get_part_path
from tools import stress

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def test_valid_shards_verify(shards, source):
    assert shardkit.verify(shards).ranks == shardkit.verify(shards, against=source).ranks == [0, 1]


def test_every_corrupt_file_is_reported(checkpoint, make_shards, tmp_path):
    shards = shutil.copytree(
        make_shards(checkpoint("llama", vocab_size=70_001), 4), tmp_path / "shards"
    )
    flip_byte(get_part_path(shards, 0), 5000)
    flip_byte(get_part_path(shards, 1), 8)
    get_part_path(shards, 2).write_bytes(b"short")
    next((shards / "shared").iterdir()).unlink()
    edit_config(shards, rms_norm_eps=1.0)
    with pytest.raises(ShardkitError) as caught:
        shardkit.verify(shards)
    lines = str(caught.value).splitlines()[1:]
    errors = {line.split()[0].partition("/")[0]: line for line in lines}
    assert errors.keys() == {"rank-00000", "rank-00001", "rank-00002", "shared", "config.json"}
    assert "embed_tokens" in errors["rank-00000"] and "lm_head" not in errors["rank-00000"]


def test_directory_with_subset_of_ranks_verifies(shards, source):
    get_part_path(shards, 0).unlink()
    with pytest.raises(ShardkitError, match="is missing"):
        shardkit.verify(shards)
    shutil.rmtree(shards / "rank-00000")
    assert shardkit.verify(shards, against=source).ranks == [1]
    shutil.rmtree(shards / "rank-00001")
    with pytest.raises(ShardkitError, match="none of its 2 rank directories"):
        shardkit.verify(shards)


def perturb_last_value(weights):
    weights[UP_PROJ][-1, -1] += 1e-6


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        (
            lambda directory: edit_weights(directory, perturb_last_value),
            f"differs from the source in {UP_PROJ}.",
        ),
        (
            lambda directory: edit_weights(directory, lambda w: w | {"extra": w[UP_PROJ] + 1}),
            "The shards lack extra.",
        ),
        (
            lambda directory: (directory / "chat_template.jinja").touch(),
            "jinja is missing from the shards.",
        ),
        (
            lambda directory: (directory / "generation_config.json").unlink(),
            "json is missing from the source.",
        ),
        (lambda directory: edit_config(directory, rms_norm_eps=1.0), "in rms_norm_eps."),
    ],
)
def test_against_reports_source_difference(change, expected_error, shards, source):
    change(source)
    with pytest.raises(ShardkitError, match=re.escape(expected_error)) as caught:
        shardkit.verify(shards, against=source)
    (line,) = str(caught.value).splitlines()[1:]
    assert line.endswith(expected_error)


@pytest.mark.parametrize("tp", [2, 3])
def test_against_compares_with_other_shards(tp, shards, source, tmp_path):
    shardkit.convert(source, tmp_path / "same", tp)
    shardkit.verify(shards, against=tmp_path / "same")
    edit_weights(source, perturb_last_value)
    shardkit.convert(source, tmp_path / "other", tp)
    with pytest.raises(ShardkitError, match=re.escape(UP_PROJ)):
        shardkit.verify(shards, against=tmp_path / "other")
    shardkit.convert(shards, tmp_path / "resharded", 4)
    with pytest.raises(ShardkitError, match="--force"):
        shardkit.convert(tmp_path / "other", tmp_path / "resharded", 4)


def test_against_detects_wrong_plan_with_equal_values(shards, source):
    down_proj = "model.layers.0.mlp.down_proj.weight"
    edit_manifest(
        shards, lambda fields: fields["tensors"][down_proj]["split"].update(role="column")
    )
    with pytest.raises(ShardkitError, match=re.escape(down_proj)):
        shardkit.verify(shards, against=source)


def test_against_rejects_different_model(shards, checkpoint):
    with pytest.raises(ShardkitError, match="The source lacks"):
        shardkit.verify(shards, against=checkpoint("gpt2"))


def test_against_accepts_cast_dtype(checkpoint, make_shards):
    source = checkpoint("t5")
    assert shardkit.verify(make_shards(source, 2, "float16"), against=source).tp == 2


def test_random_corruption_is_always_rejected(tmp_path):
    assert stress.run_corruption_trials(60, tmp_path) == {"refused": 60}
