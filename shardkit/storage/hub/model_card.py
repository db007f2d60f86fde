"""Reading the license from a source's model card, and writing the model card for shards."""

import re
from collections.abc import Mapping, Sequence

from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from yaml import YAMLError, safe_load

from shardkit.errors import ShardkitError, format_error
from shardkit.storage.hub.errors import translate_hub_errors

_LICENSE_FIELDS = ("license", "license_name", "license_link")

_BODY_TEMPLATE = """\
# {title}

{source}, partitioned into per-rank shards for tensor-parallel inference with shardkit. These are
not an ordinary checkpoint: `from_pretrained` does not load them, and `shardkit merge` converts them
back into one. The source's license{license} applies.{changes}

| Directory | dtype | Rank | Size |
|---|---|---|---|
{rows}

Each rank downloads only its own shard. Under `torchrun --nproc-per-node {tp}`:

```python
import shardkit
from transformers import AutoTokenizer

engine = shardkit.load({repo!r}{trust})
tokenizer = AutoTokenizer.from_pretrained(engine.module.name_or_path)
inputs = tokenizer(["Hello"], return_tensors="pt").to(engine.module.device)
{call}
```
"""
_GENERATE_EXAMPLE = "print(tokenizer.batch_decode(engine.generate(**inputs, max_new_tokens=32)))"


def parse_license(card: bytes) -> dict[str, str]:
    """Return the license fields in the front matter of `card`.

    A model card is optional, so invalid front matter gives an empty result instead of an error.
    """
    front_matter = REGEX_YAML_BLOCK.search(card.decode("utf-8-sig", errors="replace"))
    try:
        fields = safe_load(front_matter[2]) if front_matter else None
    except (YAMLError, RecursionError):
        return {}
    fields = fields if isinstance(fields, dict) else {}
    values = {name: fields.get(name) for name in _LICENSE_FIELDS}
    values = {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in values.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, str)}


def validate_card(repo_id: str, card: bytes) -> None:
    """Raise if the Hub rejects `card`. A commit validates it only after uploading the parts."""
    with translate_hub_errors(repo_id, "validate the card for"):
        try:
            ModelCard(card.decode()).validate()
        except ValueError as error:
            raise ShardkitError(
                f"The Hub rejects the card for {repo_id}, so nothing was uploaded: "
                f"{format_error(error)} Correct --base-model, or add your own README.md to the "
                "repository and push without --update-card."
            ) from None


def _format_code_span(text: str) -> str:
    """Return `text` as a Markdown code span, so that none of it is interpreted as markup."""
    return "`" + re.sub(r"[`|\s]+", " ", text).strip() + "`"


def _format_origin(name: str, commit: str | None) -> str:
    return _format_code_span(name) + (f" at commit {_format_code_span(commit)}" if commit else "")


def _format_license(fields: Mapping[str, str]) -> str:
    name = fields.get("license_name", fields.get("license"))
    return f", {_format_code_span(name)}," if name else ""


def describe_adapter(name: str, commit: str | None, licence: Mapping[str, str]) -> str:
    return (
        f"The LoRA adapter {_format_origin(name, commit)} is merged into the weights, so its "
        f"license{_format_license(licence)} applies too."
    )


def _describe_quantization(quantization: str, quantized_with: str | None) -> str:
    if quantized_with is None:
        return f"The weights keep the source's quantization: {_format_code_span(quantization)}."
    return (
        f"The weights were quantized with {_format_code_span(f'--quantize {quantized_with}')} to "
        f"{_format_code_span(quantization)}. This is uncalibrated round-to-nearest quantization, "
        "so the outputs differ from the source's."
    )


def render_card(
    repo_id: str,
    *,
    source: str,
    commit: str | None,
    base_model: str | None,
    licence: Mapping[str, str],
    dtype: str,
    sizes: Mapping[int, Sequence[str]],
    generates: bool,
    remote_code: bool,
    adapter_description: str | None = None,
    quantization: str | None = None,
    quantized_with: str | None = None,
) -> bytes:
    """Return the README.md for shards. `sizes` maps a TP size to each rank's formatted size."""
    license_fields = {name: licence[name] for name in _LICENSE_FIELDS if name in licence}
    tags = ["shardkit", "deepspeed"]
    metadata = ModelCardData(base_model=base_model, tags=tags, **license_fields)  # type: ignore[arg-type]
    if base_model and quantized_with:
        metadata["base_model_relation"] = "quantized"
    changes = [
        adapter_description,
        quantization and _describe_quantization(quantization, quantized_with),
    ]
    body = _BODY_TEMPLATE.format(
        title=_format_code_span(repo_id),
        source=_format_origin(source, commit),
        license=_format_license(license_fields),
        changes="".join(f"\n\n{paragraph}" for paragraph in changes if paragraph),
        rows="\n".join(
            f"| `tp{tp}` | {dtype} | {rank} | {size} |"
            for tp in sorted(sizes)
            for rank, size in enumerate(sizes[tp])
        ),
        tp=min(sizes),
        repo=repo_id,
        trust=", trust_remote_code=True" if remote_code else "",
        call=_GENERATE_EXAMPLE if generates else "print(engine(**inputs))",
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}".encode()
