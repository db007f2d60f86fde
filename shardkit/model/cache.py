"""What transformers' cache keeps for a model."""

from transformers import DynamicCache, PreTrainedModel


def get_sliding_windows(model: PreTrainedModel) -> dict[int, int]:
    """Return, by layer index, the number of tokens that each sliding-window layer caches."""
    layers = DynamicCache(config=model.config).layers
    return {
        index: window
        for index, layer in enumerate(layers)
        if (window := getattr(layer, "sliding_window", None))
    }


def count_cached_passes(model: PreTrainedModel) -> float:
    """Return the mean number of cache entries per layer. HRM runs its two stacks of layers several
    times, and its `num_hidden_layers` counts every pass."""
    config = model.config.get_text_config()
    stack_size = getattr(config, "num_layers_per_stack", None)
    return config.num_hidden_layers / (2 * stack_size) if stack_size else 1
