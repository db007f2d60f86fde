"""Real decode graphs: 16-bit accuracy, the fused kernels, NCCL, memory and threads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers.integrations import moe

import shardkit
from shardkit.runtime.decode.cuda_graph import GraphRecorder
from shardkit.runtime.decode.step import StepBuffers
from tests.kernels.test_kernels import WIDE_CONFIG
from tests.utils import kernel_cases
from tests.utils.decode_graphs import record_replays
from tests.utils.kernel_cases import FUSED, RETURN_LOGITS, TP_LAYERS, ErrorScorer, decode
from tests.utils.models import load_reference_model, make_prompts

pytestmark = pytest.mark.gpu


def run_accuracy_cases(source, shards):
    engine = shardkit.load(shards)
    scorer = ErrorScorer(source, engine)
    return {
        "window fills": decode(engine, scorer, [2]),
        "left-padded batch": decode(engine, scorer, [12, 3, 1]),
        "reused graph": decode(engine, scorer, [20, 9, 6]),
        "two buckets": decode(engine, scorer, [508, 40]),
        "beam search": decode(engine, scorer, [6, 4], num_beams=3),
    }


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama-gqa-tied", FUSED),
        ("mistral", FUSED),
        ("gpt2", FUSED),
        ("gpt_neo", FUSED),
        ("bloom", FUSED),
        ("gemma3", TP_LAYERS),
        ("qwen3_moe", TP_LAYERS),
    ],
)
def test_graphs_match_reference(name, path, tp, checkpoint, make_shards, ranks):
    experts = {"moe_intermediate_size": 128} if name == "qwen3_moe" else {}
    source = checkpoint(name, **WIDE_CONFIG, **experts)
    results = ranks(tp, "nccl").run(run_accuracy_cases, source, make_shards(source, tp, "bfloat16"))
    print(
        {
            case: (round(result["ratio"], 2), result["replay_count"])
            for case, result in results[0].items()
        }
    )
    for case, result in results[0].items():
        assert result["ratio"] <= 2, case
        assert set(result["paths"]) == {path}, case
        assert result["replay_count"] >= kernel_cases.NEW_TOKENS - 3, case
        assert results[-1][case]["tokens"] == result["tokens"], case


def generate_logits(engine):
    inputs = make_prompts([9, 4], "cuda") | {"max_new_tokens": 12} | RETURN_LOGITS
    with record_replays() as graphs:
        return torch.stack(engine.generate(**inputs).logits), set(graphs)


def check_graphs_after_memory_changes(shards):
    engine = shardkit.load(shards, max_tokens=64)
    first_logits, first_graphs = generate_logits(engine)
    larger_engine = shardkit.load(shards, max_tokens=50_000)  # This moves the workspace.
    generate_logits(larger_engine)
    logits, graphs = generate_logits(engine)
    assert graphs and not graphs & first_graphs and logits.equal(first_logits)
    expected, _ = generate_logits(engine)
    del larger_engine
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    logits, later_graphs = generate_logits(engine)
    assert later_graphs == graphs and logits.equal(expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_graphs_survive_freed_and_moved_memory(name, checkpoint, make_shards, ranks):
    shards = make_shards(checkpoint(name, **WIDE_CONFIG), 1, "float16")
    ranks(1).stop()  # Restart the rank, so that no earlier model has grown the workspace.
    ranks(1).run(check_graphs_after_memory_changes, shards)


def test_reload_keeps_the_graphs(checkpoint, make_shards, tmp_path):
    source = checkpoint("llama", **WIDE_CONFIG)
    fine_tune = load_reference_model(source)
    fine_tune.model.layers[0].mlp.up_proj.weight.data.neg_()
    fine_tune.save_pretrained(tmp_path)
    engine = shardkit.load(make_shards(source, 1, "float16"))
    _, graphs = generate_logits(engine)
    engine.reload(make_shards(tmp_path, 1, "float16"))
    assert graphs and generate_logits(engine)[1] == graphs
    assert decode(engine, ErrorScorer(tmp_path, engine), [9, 4])["ratio"] <= 2


def test_other_threads_can_sample_during_capture(checkpoint, make_shards):
    engine = shardkit.load(make_shards(checkpoint("llama", **WIDE_CONFIG), 1, "float16"))
    is_finished = threading.Event()

    def sample_until_finished():
        while not is_finished.is_set():
            torch.rand(1000, device="cuda").sum().item()

    with record_replays() as graphs, ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample_until_finished)
        try:
            for batch_size in range(1, 6):
                engine.generate(**make_prompts([5] * batch_size, "cuda"), max_new_tokens=4)
        finally:
            is_finished.set()
        sampler.result()
    assert len(set(graphs)) == 5


def count_replays(source, shards):
    engine = shardkit.load(shards)
    return decode(engine, ErrorScorer(source, engine), [9, 4])["replay_count"]


def test_gloo_group_decodes_eagerly(checkpoint, make_shards, ranks):
    source = checkpoint("llama", **WIDE_CONFIG)
    assert ranks(2).run(count_replays, source, make_shards(source, 2, "float16")) == [0, 0]


def destroy_group_with_live_graphs(source, shards):
    compute_logits = StepBuffers.compute_logits
    with mock.patch.object(
        StepBuffers, "compute_logits", lambda *args: compute_logits(*args).sum().item()
    ):
        assert count_replays(source, shards) == 0
    engine = shardkit.load(shards)
    assert decode(engine, ErrorScorer(source, engine), [9, 4])["replay_count"]
    dist.destroy_process_group()


def test_nccl_group_survives_a_failed_capture_and_shuts_down(checkpoint, make_shards, ranks):
    source = checkpoint("llama", **WIDE_CONFIG)
    pool = ranks(2, "nccl")
    try:
        pool.run(destroy_group_with_live_graphs, source, make_shards(source, 2, "float16"))
    finally:
        pool.stop()


def test_graph_does_not_copy_experts(checkpoint):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch's grouped product cannot be captured on this GPU")
    engine = shardkit.load(checkpoint("qwen3_moe", moe_intermediate_size=128), dtype="bfloat16")
    capture = GraphRecorder.capture
    copy_counts = []

    def count_copies(recorder, step):
        with mock.patch.object(moe, "_batched_linear", wraps=moe._batched_linear) as multiply:
            graph = capture(recorder, step)
        copy_counts.append(multiply.call_count)
        return graph

    with mock.patch.object(GraphRecorder, "capture", count_copies), record_replays() as graphs:
        engine.generate(**make_prompts([5], engine.device), min_new_tokens=4, max_new_tokens=4)
    assert graphs
    assert copy_counts == [0]
