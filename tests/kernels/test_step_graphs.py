"""The server's decode steps as graphs over padded inputs, against transformers."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import shardkit
from shardkit.model import decode_inputs
from shardkit.runtime.batching import continuous
from shardkit.runtime.batching.selection import create_batcher
from shardkit.runtime.batching.step_graphs import StepGraphs
from tests.distributed.test_batching import create_sequences, generate_reference, run_sequences
from tests.utils.decode_graphs import FakeRecorder
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts

# Five requests are padded to six, and the longest is past the tiny models' sliding window.
PROMPTS = [make_prompts([length])["input_ids"][0].tolist() for length in (40, 1, 9, 23, 2)]


@contextmanager
def record_steps():
    """Yield a list that receives, for each replayed step, its logit error against an eager one."""
    errors = []
    run_step = StepGraphs.run_step

    def run_and_compare(graphs, forward, inputs):
        is_replay = graphs._graphs.get(decode_inputs.get_decode_shape(inputs))
        output = run_step(graphs, forward, inputs)
        if is_replay:
            expected = forward(**inputs).logits
            errors.append(compute_logit_error(output.logits[:, : expected.shape[1]], expected))
        return output

    with mock.patch.object(StepGraphs, "run_step", run_and_compare):
        yield errors


@torch.no_grad()
def serve_prompts(engine, prompts=PROMPTS):
    batcher = create_batcher(
        engine.module, engine.communicator, context_length=256, cache_tokens=1024
    )
    return run_sequences(batcher, create_sequences(prompts), initial_count=3)


def serve_with_fake_graphs(source, prepare_model=id):
    """Return the tokens, and whether a step was replayed."""
    engine = shardkit.load(source, device="cpu")
    prepare_model(engine.module)
    copy_from = decode_inputs.DecodeInputs.copy_from
    with (
        mock.patch.object(continuous, "create_recorder", FakeRecorder),
        mock.patch.object(continuous, "is_kernel_dtype", return_value=True),
        mock.patch.object(decode_inputs, "_MIN_KEY_COUNT", 16),
        mock.patch.object(
            decode_inputs.DecodeInputs, "copy_from", autospec=True, side_effect=copy_from
        ) as copy,
    ):
        token_ids = serve_prompts(engine)
    return token_ids, copy.call_count > len({call.args[0] for call in copy.call_args_list})


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_replayed_steps_match_reference(name, checkpoint, ranks):
    expected = generate_reference(load_reference_model(checkpoint(name)), PROMPTS)
    assert ranks(2).run(serve_with_fake_graphs, checkpoint(name)) == [(expected, True)] * 2


def test_padded_step_reads_no_tensor_on_the_host(checkpoint):
    """`FakeRecorder` checks this only at TP 1."""
    expected = generate_reference(load_reference_model(checkpoint("gemma2")), PROMPTS)
    assert serve_with_fake_graphs(checkpoint("gemma2")) == (expected, True)


def double_output(_module, _inputs, output):
    return 2 * output


def test_hooked_model_runs_eagerly(checkpoint, caplog):
    def add_hook(model):
        return model.model.norm.register_forward_hook(double_output)

    reference = load_reference_model(checkpoint("llama"))
    add_hook(reference)
    with caplog.at_level(logging.INFO, "shardkit"):
        result = serve_with_fake_graphs(checkpoint("llama"), add_hook)
    assert result == (generate_reference(reference, PROMPTS), False)
    assert f"without a CUDA graph, because of code from {__name__}" in caplog.text


def test_wrong_graph_is_rejected_and_leaves_the_cache_intact(checkpoint, caplog):
    copy_and_pad = decode_inputs._copy_and_pad

    def shift_tokens(buffer, values, padding):
        copy_and_pad(buffer, values + 1 if values.ndim == 2 else values, padding)

    with (
        mock.patch.object(decode_inputs, "_copy_and_pad", shift_tokens),
        caplog.at_level(logging.INFO, "shardkit"),
    ):
        result = serve_with_fake_graphs(checkpoint("llama"))
    assert result == (generate_reference(load_reference_model(checkpoint("llama")), PROMPTS), False)
    assert "logits differ from the eager step's" in caplog.text


def measure_replay_errors(source):
    with record_steps() as errors:
        serve_prompts(shardkit.load(source, dtype="float16"))
    return errors


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_cuda_graphs_match_eager_steps(name, tp, checkpoint, ranks):
    for errors in ranks(tp, "nccl").run(measure_replay_errors, checkpoint(name)):
        assert errors
        assert max(errors) < 10 * torch.finfo(torch.float16).eps
