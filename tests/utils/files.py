"""Reading and modifying checkpoint and shard directories."""

import json
import stat

from safetensors.torch import load_file, save_file

from shardkit.shards.manifest import _compute_digest


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def edit_weights(directory, change):
    """Rewrite model.safetensors. `change` modifies the state dict in place or returns a new one."""
    path = directory / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    changed = change(weights)
    save_file(changed if isinstance(changed, dict) else weights, path, {"format": "pt"})


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def get_part_path(shards, rank):
    """Return a part of `rank`, made writable so that a test can corrupt it without being root."""
    return make_writable(next((shards / f"rank-{rank:05}").iterdir()))


def make_writable(path):
    path.chmod(path.stat().st_mode | stat.S_IWUSR)
    return path


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.unlink()  # A rank may still have the old file mapped.
    path.write_bytes(data)


def edit_manifest(shards, change):
    """Apply `change` to the manifest's fields and recompute its digest."""
    fields = json.loads((shards / "shardkit.json").read_text())
    del fields["digest"]
    change(fields)
    (shards / "shardkit.json").write_text(json.dumps(fields | {"digest": _compute_digest(fields)}))


def list_part_names(shards):
    """Return the parts' paths. Each contains a digest, so equal lists imply equal contents."""
    return sorted(str(path.relative_to(shards)) for path in shards.glob("*/*.safetensors"))
