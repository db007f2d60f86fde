"""The runner's logic against plain transformers in float32, with real graphs or a plain call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, GenerationConfig, pipeline

from shardkit.model.static_cache import LayerLayout, find_bucket
from shardkit.runtime.decode import eligibility, model_runner
from tests.kernels.test_modified_models import LAYER_EDITS, PATCHES
from tests.utils import fake_op
from tests.utils.decode_graphs import (
    GRAPH_LOADERS,
    FakeRecorder,
    load_with_fake_graphs,
    record_replays,
)
from tests.utils.kernel_cases import FUSED, RETURN_LOGITS, ErrorScorer, decode
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.reference import TOLERANCE

each_loader = pytest.mark.parametrize("load", GRAPH_LOADERS)


class EngineAndReference:
    def __init__(self, load, source, shards, **options):
        self.engine = load(shards, **options)
        self.device = self.engine.module.device
        self.reference = load_reference_model(source).to(self.device)
        self.models = self.engine.module, self.reference

    def assert_same_output(self, lengths=(9, 4), new_tokens=8, create_settings=None, **settings):
        """Return the graph of each replayed step. `create_settings` is called for each model."""
        inputs = make_prompts(lengths, self.device) | {"max_new_tokens": new_tokens} | settings
        outputs = []
        with record_replays() as graphs:
            for model in self.models:
                torch.manual_seed(0)
                model_settings = create_settings(model) if create_settings else {}
                outputs.append(model.generate(**inputs, **model_settings, **RETURN_LOGITS))
        actual, expected = outputs
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert max(map(compute_logit_error, actual.logits, expected.logits)) < TOLERANCE
        self.outputs = outputs
        return graphs


@pytest.fixture
def load_pair(load, checkpoint, make_shards):
    def load_named_pair(name="llama", **options):
        return EngineAndReference(
            load, checkpoint(name), make_shards(checkpoint(name), 1), **options
        )

    return load_named_pair


@given(st.integers(1, 1 << 20), st.none() | st.integers(2, 5000))
def test_bucket_is_stable_and_bounds_unused_storage(length, window):
    layouts = [LayerLayout((1, 1, 1), (1, 1, 1), torch.float32, window)]
    bucket = find_bucket(length, layouts)
    assert length in bucket and bucket.stop <= max(length + 256, 1.25 * length)
    assert find_bucket(bucket[-1], layouts) == bucket == find_bucket(bucket[0], layouts)
    if window:
        assert (bucket[0] < window) == (bucket[-1] < window)
        assert bucket.stop - layouts[0].get_start(bucket) < window + len(bucket) + 16


@each_loader
@pytest.mark.parametrize(
    "name", ["llama-gqa-tied", "gpt2", "gpt_neox", "bloom", "opt", "mistral", "gemma3", "falcon-rw"]
)
def test_replayed_steps_match_reference(name, load_pair):
    pair = load_pair(name)
    assert pair.assert_same_output([1])
    assert pair.assert_same_output([3, 1, 2], new_tokens=12)
    assert len(pair.assert_same_output([12, 3, 1])) >= 6


@each_loader
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_cache_grows_across_buckets_and_graphs_are_reused(name, load_pair):
    pair = load_pair(name)
    graphs = pair.assert_same_output([250, 30], new_tokens=14)
    assert len(graphs) == 11 and len(set(graphs)) == 2
    later_graphs = pair.assert_same_output([248, 100], new_tokens=14)
    assert len(later_graphs) == 13 and set(later_graphs) == set(graphs)


@each_loader
@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [{"do_sample": True}, {"num_beams": 3}, {"guidance_scale": 2.0}, {"prefill_chunk_size": 4}],
    ids=lambda settings: next(iter(settings)),
)
def test_generation_settings_match_reference(name, settings, load_pair):
    assert load_pair(name).assert_same_output([9, 9], **settings)


@each_loader
@pytest.mark.parametrize("name", ["llama-gqa-tied", "gemma3", "falcon-rw"])
def test_long_prompt_matches_reference(name, load_pair):
    assert len(load_pair(name).assert_same_output([600, 30], new_tokens=4)) == 2


@each_loader
@pytest.mark.parametrize("name", ["gpt_neo", "mpt"])
def test_layers_without_static_cache_support_run_eagerly(name, load_pair):
    assert not load_pair(name).assert_same_output([2], new_tokens=10)


@pytest.mark.parametrize("name", ["mistral", "gpt_neo", "bloom"])
def test_fused_layers_run_inside_the_step(name, checkpoint, make_shards):
    source = checkpoint(name, hidden_size=192)
    with (
        mock.patch.object(model_runner, "create_recorder", FakeRecorder),
        # The fake op is Python code outside the libraries.
        mock.patch.object(
            eligibility, "_LIBRARY_PACKAGES", {*eligibility._LIBRARY_PACKAGES, "tests"}
        ),
    ):
        engine = fake_op.load(make_shards(source, 1, "float16"), kernel_inject=True)
        for lengths in ([2], [40, 3]):
            result = decode(engine, ErrorScorer(source, engine), lengths)
            assert result["ratio"] <= 2 and result["replay_count"] >= 5
            assert set(result["paths"]) == {FUSED}


@each_loader
def test_assisted_generation_crops_the_cache(load_pair, checkpoint):
    pair = load_pair()
    pair.assert_same_output([3], new_tokens=24, prompt_lookup_num_tokens=2)
    target = load_reference_model(checkpoint("qwen2")).to(pair.device)
    inputs = make_prompts([9], pair.device) | {"max_new_tokens": 12}
    pair.engine.generation_config.assistant_confidence_threshold = 0
    with record_replays() as graphs:
        tokens = target.generate(**inputs, assistant_model=pair.engine)
    assert graphs and tokens.equal(target.generate(**inputs))


@each_loader
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_returned_cache_survives_later_calls_and_can_be_continued(name, load_pair):
    pair = load_pair(name)
    graphs = pair.assert_same_output()
    outputs = dict(zip(pair.models, pair.outputs, strict=True))
    assert pair.assert_same_output([11, 2])[0] is graphs[0]
    mask = torch.nn.functional.pad(make_prompts([9, 4])["attention_mask"], (0, 8), value=1)
    assert pair.assert_same_output(
        input_ids=outputs[pair.reference].sequences,
        attention_mask=mask.to(pair.device),
        create_settings=lambda model: {"cache": outputs[model].cache},
    )


@each_loader
def test_callers_cache_is_intact_after_an_error(load_pair):
    pair = load_pair()
    caches = [DynamicCache(), DynamicCache()]

    def raise_at_sixth_token(ids, scores):
        if ids.shape[1] == 14:
            raise KeyboardInterrupt
        return scores

    for model, cache in zip(pair.models, caches, strict=True):
        inputs = make_prompts([9, 4], pair.device) | {"cache": cache, "max_new_tokens": 8}
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, logits_processor=[raise_at_sixth_token])
    assert len(pair.assert_same_output([11, 2])) == 7
    for actual, expected in zip(*(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(actual.values[0], expected.values[0], atol=1e-4, rtol=0)


@each_loader
@pytest.mark.parametrize(
    "settings",
    [
        {"output_hidden_states": True},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_unsupported_arguments_run_eagerly(settings, load_pair):
    pair = load_pair()
    assert pair.assert_same_output()
    assert not pair.assert_same_output(**settings)
    assert pair.assert_same_output()


@each_loader
def test_torch_modes_see_every_step(load_pair):
    pair = load_pair()
    with torch.inference_mode():
        assert pair.assert_same_output()
    with FlopCounterMode(display=False):
        assert not pair.assert_same_output()
    assert pair.assert_same_output()


@each_loader
def test_kernel_inject_false_disables_graphs(load_pair):
    assert not load_pair(kernel_inject=False).assert_same_output()


@each_loader
@pytest.mark.parametrize("edit", LAYER_EDITS)
def test_edit_after_capture_discards_the_graph(edit, load_pair):
    pair = load_pair()
    graphs = pair.assert_same_output()
    for model in pair.models:
        LAYER_EDITS[edit](model.model.layers[1])
    later_graphs = pair.assert_same_output()
    assert not set(graphs) & set(later_graphs)
    # These edits add no code of the user's, so the model is captured again.
    assert bool(later_graphs) == (edit in ("attribute", "restored forward"))


@each_loader
@pytest.mark.parametrize("patch", ["mlp", "layer", "model", "function", "global hook"])
def test_library_patch_after_capture_runs_eagerly(patch, load_pair):
    pair = load_pair()
    assert pair.assert_same_output()
    with PATCHES[patch]():
        assert not pair.assert_same_output()
    assert pair.assert_same_output()


@each_loader
def test_config_edit_discards_the_graph_but_weight_edit_does_not(load_pair):
    pair = load_pair()
    graphs = pair.assert_same_output()
    for model in pair.models:
        model.model.norm.weight.data.neg_()
        model.model.rotary_emb.inv_freq.mul_(0.5)
        model.name_or_path = "fine-tune"
        model.config.name_or_path = "fine-tune"
        model.generation_config = GenerationConfig(repetition_penalty=1.5)
    assert set(pair.assert_same_output()) == set(graphs)
    for model in pair.models:
        model.config.num_hidden_layers = 1
    assert not set(pair.assert_same_output()) & set(graphs)


@each_loader
def test_hook_added_during_generation_takes_effect_at_once(load_pair):
    def create_settings(model):
        def add_hook(ids, scores):
            if ids.shape[1] == 13:
                LAYER_EDITS["hook"](model.model.layers[1])
            return scores

        return {"logits_processor": [add_hook]}

    assert len(load_pair().assert_same_output(create_settings=create_settings)) == 3


@each_loader
def test_window_that_only_the_cache_applies_is_not_lost(load_pair):
    """Llama's mask ignores `sliding_window`, but its `DynamicCache` drops the older tokens."""
    pair = load_pair()
    for model in pair.models:
        model.config.sliding_window = 8
    assert len(pair.assert_same_output([3], new_tokens=12)) == 4


@each_loader
@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_length_dependent_rope_matches_reference(
    rope_type, load, checkpoint, make_shards, tmp_path
):
    model = load_reference_model(checkpoint("llama", max_position_embeddings=12))
    model.config.rope_parameters |= {"rope_type": rope_type, "factor": 4.0}
    if rope_type == "longrope":
        model.config.rope_parameters |= {
            "original_max_position_embeddings": 12,
            "short_factor": [1.0] * 12,
            "long_factor": [4.0] * 12,
        }
    model.save_pretrained(tmp_path)
    pair = EngineAndReference(load, tmp_path, make_shards(tmp_path, 1))
    pair.assert_same_output()
    assert bool(pair.assert_same_output()) == (rope_type == "longrope")


@each_loader
def test_failed_capture_falls_back_and_is_not_retried_forever(load_pair):
    pair = load_pair()
    compute_logits = model_runner.StepBuffers.compute_logits
    calls = []

    def read_logits_on_host(buffers, forward):
        calls.append(forward)
        return compute_logits(buffers, forward).sum().item()

    with mock.patch.object(model_runner.StepBuffers, "compute_logits", read_logits_on_host):
        for _ in range(5):
            assert not pair.assert_same_output(do_sample=True)
    assert len(calls) == 3
    assert load_pair().assert_same_output(do_sample=True)


@each_loader
def test_graphs_over_the_memory_limit_are_not_kept(load_pair):
    pair = load_pair()
    with mock.patch.object(model_runner, "_MAX_IDLE_MEMORY_FRACTION", 1e-9):
        assert len(pair.assert_same_output()) == len(pair.assert_same_output()) == 6


@pytest.mark.parametrize("load", [load_with_fake_graphs])
def test_cache_that_would_not_fit_twice_runs_eagerly(load_pair):
    pair = load_pair()
    with mock.patch.object(FakeRecorder, "get_available_bytes", return_value=1 << 20):
        assert not pair.assert_same_output()
    assert pair.assert_same_output()


@each_loader
def test_model_with_a_runner_compiles_as_one_graph(load_pair):
    pair = load_pair()
    inputs = make_prompts([9], pair.device)
    with torch.no_grad():
        logits = torch.compile(pair.engine.module, backend="eager", fullgraph=True)(**inputs).logits
        assert compute_logit_error(logits, pair.reference(**inputs).logits) < TOLERANCE


@each_loader
def test_concurrent_calls_do_not_share_a_cache(load_pair):
    pair = load_pair()
    prompts = [make_prompts([3 + index] * (1 + index % 3), pair.device) for index in range(12)]

    def generate_tokens(inputs):
        return pair.engine.generate(**inputs, max_new_tokens=16, do_sample=True, top_k=1).tolist()

    with record_replays() as graphs, ThreadPoolExecutor(4) as pool:
        tokens = list(pool.map(generate_tokens, prompts))
    assert len(graphs) >= 14 * len(prompts)
    assert tokens == [pair.reference.generate(**p, max_new_tokens=16).tolist() for p in prompts]


@each_loader
def test_profiler_postpones_the_capture(load_pair):
    pair = load_pair()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_stack=True):
        assert not pair.assert_same_output(new_tokens=3)
    assert pair.assert_same_output()


@each_loader
def test_failed_captures_of_one_shape_leave_other_shapes_on_graphs(load_pair):
    pair = load_pair()
    with mock.patch.object(model_runner, "are_logits_close", return_value=False) as comparison:
        for _ in range(5):
            assert not pair.assert_same_output(lengths=(9, 4))
    assert comparison.call_count == 3
    assert pair.assert_same_output(lengths=(9,))


@each_loader
def test_generation_fields_of_the_config_keep_the_graphs(load_pair):
    pair = load_pair()
    graph = pair.assert_same_output()[0]
    pair.engine.config.update({"use_cache": False, "bos_token_id": 7})
    assert pair.assert_same_output()[0] is graph


@pytest.mark.parametrize("load", [load_with_fake_graphs])
def test_batch_whose_expert_copies_exceed_the_memory_limit_runs_eagerly(load_pair):
    pair = load_pair("mixtral")
    experts = pair.reference.model.layers[0].mlp.experts
    expert_bytes = experts.gate_up_proj[0].nbytes + experts.down_proj[0].nbytes
    max_bytes = 1.5 * pair.reference.config.num_experts_per_tok * expert_bytes
    fraction = max_bytes / FakeRecorder.total_bytes
    with mock.patch.object(model_runner, "_MAX_IDLE_MEMORY_FRACTION", fraction):
        assert pair.assert_same_output(lengths=(9,))
        assert not pair.assert_same_output(lengths=(9, 4))


@each_loader
def test_pipeline_replays_graphs(load_pair, checkpoint_with_tokenizer):
    pair = load_pair()
    options = {"tokenizer": str(checkpoint_with_tokenizer), "device": pair.device}
    with record_replays() as graphs:
        actual, expected = (
            pipeline("text-generation", model=model, **options)(
                "w5 w9 w7", max_new_tokens=8, do_sample=False
            )
            for model in (pair.engine, pair.reference)
        )
    assert actual == expected and len(graphs) == 6


def count_replays_with_rank_local_changes(load, source, shards):
    pair = EngineAndReference(load, source, shards)
    is_last_rank = pair.engine.tp_rank == 1
    counts = [len(pair.assert_same_output()), len(pair.assert_same_output())]
    layer = pair.engine.module.model.layers[0]
    with layer.register_forward_hook(lambda *_: None) if is_last_rank else nullcontext():
        counts.append(len(pair.assert_same_output()))
    counts.append(len(pair.assert_same_output()))
    failure = mock.patch.object(model_runner, "are_logits_close", return_value=not is_last_rank)
    with failure:
        counts.append(len(pair.assert_same_output([9])))
    return [*counts, len(pair.assert_same_output([9], num_beams=2))]


@each_loader
def test_ranks_take_the_same_decision(load, checkpoint, make_shards, ranks):
    source = checkpoint("mistral")
    pool = ranks(2, "gloo" if load is load_with_fake_graphs else "nccl")
    counts = pool.run(count_replays_with_rank_local_changes, load, source, make_shards(source, 2))
    assert counts == [[6, 7, 0, 6, 0, 7]] * 2
