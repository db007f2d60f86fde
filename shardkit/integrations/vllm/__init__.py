"""`vllm serve SHARDS --load-format shardkit`.

vLLM receives what `shardkit merge` would write, and its own weight loaders partition it. The
tensors are deferred, so a rank reads only the slices that those loaders copy.

Every vLLM process calls `register_plugin`, whatever its load format. The modules that it imports
therefore import the rest of shardkit only when they are used.
"""

LOAD_FORMAT = "shardkit"


def register_plugin() -> None:
    """The `vllm.general_plugins` entry point."""
    from vllm.model_executor.model_loader import register_model_loader

    from shardkit.integrations.vllm.engine_arguments import patch_engine_arguments
    from shardkit.integrations.vllm.model_loader import ShardkitModelLoader

    register_model_loader(LOAD_FORMAT)(ShardkitModelLoader)
    patch_engine_arguments()
