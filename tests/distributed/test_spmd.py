"""RNG state, threads, tracers and compilers must not desynchronize ranks undetected."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig, AutoModelForMaskedLM

import shardkit
from shardkit.distributed.call_lock import _STATES_BY_GROUP
from tests.utils.daemon import wait_until
from tests.utils.models import load_reference_model
from tests.utils.reference import BACKENDS, get_error_message

IDS = torch.arange(3, 11)[None]


class RngConsumingStreamer:
    """Advances rank 1's RNG, as another thread might, but at a fixed step."""

    def __init__(self, device):
        self.device = device
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        if len(self.tokens) == IDS.numel() + 3 and dist.get_rank() == 1:
            torch.rand(1000, device=self.device)


def sample_with_diverging_rng(shards, device):
    engine = shardkit.load(shards, device=device)
    streamer = RngConsumingStreamer(device)
    ids = IDS.to(device)
    settings = {"do_sample": True, "temperature": 9.0, "min_new_tokens": 20, "max_new_tokens": 20}
    torch.manual_seed(0)
    message = get_error_message(engine.generate, ids, streamer=streamer, **settings)
    torch.manual_seed(0)
    return message, streamer.tokens, engine.generate(ids, **settings)[0].tolist()


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_diverging_ranks_stop_before_streaming_incorrect_token(device, backend, shards, ranks):
    (message, streamed, expected), (rank_1_message, *_) = ranks(2, backend).run(
        sample_with_diverging_rng, shards, device
    )
    assert message == rank_1_message and "chose different tokens" in message
    assert IDS.numel() + 3 < len(streamed) < len(expected) and streamed == expected[: len(streamed)]


class RngConsumingProcessor:
    def __call__(self, _ids, scores):
        torch.rand(1000 * dist.get_rank())
        return scores


def sample_one_diverging_token(shards):
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 1}
    engine = shardkit.load(shards, device="cpu")
    return get_error_message(
        engine.generate, IDS, logits_processor=[RngConsumingProcessor()], **settings
    )


def test_diverging_last_token_is_detected(shards, ranks):
    for message in ranks(2).run(sample_one_diverging_token, shards):
        assert "different tokens" in message


def get_random_values_after_sampling(source, shards, device):
    random_values = []
    ids = IDS.to(device)
    for model in (shardkit.load(shards, device=device), load_reference_model(source).to(device)):
        torch.manual_seed(1)
        model.generate(ids, do_sample=True, min_new_tokens=4, max_new_tokens=4)
        random_values.append(torch.rand(3, device=device).tolist())
    return random_values


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_equal_rng_states_stay_equal_after_sampling(device, backend, source, shards, ranks):
    (actual, expected), (rank_1_actual, _) = ranks(2, backend).run(
        get_random_values_after_sampling, source, shards, device
    )
    assert actual == rank_1_actual == expected


def run_overlapping_calls(shards, model_count, use_base_model):
    """Only rank 0's calls overlap."""
    models = [shardkit.load(shards, device="cpu").module for _ in range(model_count)]
    first_model, last_model = (
        m.base_model if use_base_model else m for m in (models[0], models[-1])
    )
    call_started = threading.Event()
    messages = []
    lock_state = _STATES_BY_GROUP[dist.group.WORLD.group_name]

    def pause(*_):
        """Return once the second call waits for the lock, or has returned."""
        call_started.set()
        wait_until(lambda: lock_state.waiting_threads or messages)

    if dist.get_rank() == 0:
        models[0].model.layers[1].register_forward_pre_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        first_call = pool.submit(get_error_message, first_model, IDS)
        if dist.get_rank() == 0:
            call_started.wait()
            messages.append(get_error_message(last_model, IDS))
    messages += [first_call.result(), get_error_message(last_model, IDS)]
    return messages, shardkit.load(shards, device="cpu")(IDS).logits.tolist()


@pytest.mark.parametrize(("model_count", "use_base_model"), [(1, False), (2, False), (1, True)])
def test_concurrent_calls_raise_on_every_rank(model_count, use_base_model, source, shards, ranks):
    (rank_0_errors, reloaded_logits), (rank_1_errors, _) = ranks(2).run(
        run_overlapping_calls, shards, model_count, use_base_model
    )
    assert len(rank_0_errors) == 3
    assert all("Two threads called" in message for message in rank_0_errors)
    assert all("Load the model again" in message for message in rank_1_errors)
    torch.testing.assert_close(
        torch.tensor(reloaded_logits), load_reference_model(source)(IDS).logits
    )


class SlowEndStreamer:
    def __init__(self):
        self.ended = threading.Event()

    def put(self, _tokens):
        pass

    def end(self):
        self.ended.set()
        time.sleep(0.3)


def generate_at_stream_end(shards, device):
    engine = shardkit.load(shards, device=device)
    streamer = SlowEndStreamer()
    generate = partial(engine.generate, IDS.to(device), max_new_tokens=4, do_sample=False)
    with ThreadPoolExecutor(1) as pool:
        first_call = pool.submit(generate, streamer=streamer)
        streamer.ended.wait()
        return generate().tolist(), first_call.result().tolist()


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_next_call_may_start_when_a_stream_ends(device, backend, source, shards, ranks):
    expected = (
        load_reference_model(source).generate(IDS, max_new_tokens=4, do_sample=False).tolist()
    )
    assert (
        ranks(2, backend).run(generate_at_stream_end, shards, device) == [(expected, expected)] * 2
    )


def run_forward_at_stream_end(shards, same_seed, compiled):
    model = shardkit.load(shards, device="cpu").module
    streamer = SlowEndStreamer()
    call = LogitsModule(model)
    call = torch.compile(call, backend="eager", fullgraph=True) if compiled else call
    torch.manual_seed(0 if same_seed else dist.get_rank())
    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        call(IDS)
        pool.submit(model.generate, IDS, max_new_tokens=2, streamer=streamer)
        streamer.ended.wait()
        torch.manual_seed(7)
        logits = (
            call(IDS) if compiled else model(inputs_embeds=model.model.embed_tokens(IDS)).logits
        )
    return torch.initial_seed(), logits.tolist()


@pytest.mark.parametrize(("same_seed", "compiled"), [(True, True), (False, False)])
def test_seeding_and_forward_may_start_when_a_stream_ends(
    same_seed, compiled, source, shards, ranks
):
    for seed, logits in ranks(2).run(run_forward_at_stream_end, shards, same_seed, compiled):
        assert seed == 7
        torch.testing.assert_close(torch.tensor(logits), load_reference_model(source)(IDS).logits)


class LogitsModule(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


TRACERS = {
    "jit": lambda model: torch.jit.trace(model, IDS, check_trace=False),
    "make_fx": lambda model: make_fx(model, _error_on_data_dependent_ops=False)(IDS),
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
}


def trace_on_rank_0(shards, tracer):
    model = LogitsModule(shardkit.load(shards, device="cpu").module)
    with torch.no_grad():
        if dist.get_rank() == 0:
            model = TRACERS[tracer](model)
        elif tracer != "compile":  # Other tracers run the model, so this rank must too.
            model(IDS)
        with pytest.raises(Exception, match="different values for input_ids"):
            model(IDS + dist.get_rank())
        return model(IDS.flip(1)).tolist()


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_model_keeps_input_check_and_collectives(tracer, source, shards, ranks):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    expected = load_reference_model(source)(IDS.flip(1)).logits
    for logits in ranks(2).run(trace_on_rank_0, shards, tracer):
        torch.testing.assert_close(torch.tensor(logits), expected)


def count_compiled_graphs(shards):
    """Return the graph count after each of two loads, and after each decoding step."""
    graphs = []
    counts = []
    cache = None
    torch.compiler.reset()

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for _ in range(2):
        model = LogitsModule(shardkit.load(shards, device="cpu").module)
        with torch.no_grad():
            torch.compile(model, backend=backend, fullgraph=True)(IDS)
        counts.append(len(graphs))
    decode_step = torch.compile(model.model, backend=backend, fullgraph=True)
    for token in IDS.split(1, dim=1):
        with torch.no_grad():
            cache = decode_step(token.clone(), past_key_values=cache).past_key_values
        counts.append(len(graphs))
    return counts


@pytest.mark.slow
def test_reload_and_longer_cache_do_not_recompile(shards, ranks):
    for counts in ranks(2).run(count_compiled_graphs, shards):
        assert counts[:2] == [1, 1] and counts[-1] == counts[-4]


def run_custom_generate(shards):
    with torch.device("meta"):
        model = AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(shards))
    model.generation_config = None
    model.generate = lambda ids: model(ids).logits.argmax(-1)
    return shardkit.load(shards, model=model, device="cpu").generate(IDS).tolist()


def test_custom_generate_method_matches_reference(checkpoint, make_shards, ranks):
    source = checkpoint("bert")
    expected = load_reference_model(source)(IDS).logits.argmax(-1).tolist()
    assert ranks(2).run(run_custom_generate, make_shards(source, 2)) == [expected] * 2
