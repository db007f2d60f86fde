"""Creates a LoRA adapter, and merges it with PEFT before a plain conversion."""

from pathlib import Path

from benchmarks.trial import Trial

LORA_RANK = 16


def create_adapter(source: Path, directory: Path) -> Path:
    """Write a float32 adapter, as PEFT trains them, for every linear layer of `source`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(source), config).save_pretrained(directory)
    return directory


def time_peft_merge(source: Path, adapter: Path, merged: Path, out: Path, tp: int) -> Trial:
    """Time `merge_and_unload`, `save_pretrained` and `convert` in one process.

    The base model is memory-mapped, the adapter is not initialized before it is loaded, and the
    intermediate checkpoint `merged` is read from the page cache without being synced.
    """
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    from shardkit import convert

    yield None
    base_model = LlamaForCausalLM.from_pretrained(source)
    model = PeftModel.from_pretrained(
        base_model, adapter, torch_device="cpu", low_cpu_mem_usage=True
    )
    model.merge_and_unload().save_pretrained(merged)
    convert(merged, out, tp)
    yield "call"
    return None
