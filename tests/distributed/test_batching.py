"""`generate_batch` and the server's batchers, against transformers' own greedy tokens."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import GenerationConfig, TopPLogitsWarper

import shardkit
from shardkit.runtime.batching import cache_size
from shardkit.runtime.batching.batcher import RejectedInputError
from shardkit.runtime.batching.continuous import ContinuousBatcher
from shardkit.runtime.batching.selection import create_batcher
from shardkit.runtime.batching.sequence import SamplingParameters, Sequence
from shardkit.utils.memory import MemoryInfo
from tests.utils.models import MODELS, load_reference_model, make_prompts
from tests.utils.multimodal_inputs import make_multimodal_inputs
from tests.utils.reference import BACKENDS, get_error_message
from tests.utils.tiny_configs import build_tiny_model
from tests.utils.tiny_multimodal import build_multimodal_model

PROMPTS = [make_prompts([length])["input_ids"][0].tolist() for length in (70, 1, 9, 23)]
NEW_TOKEN_COUNT = 8
# At TP 2, one rank has two KV heads and the other has one.
UNEVEN_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3}


def generate_reference(model, prompts, count=NEW_TOKEN_COUNT):
    outputs = []
    for prompt in prompts:
        input_ids = torch.tensor([prompt])
        mask = torch.ones_like(input_ids)
        output = model.generate(input_ids, attention_mask=mask, max_new_tokens=count)
        outputs.append(output[0, -count:].tolist())
    return outputs


def call_generate_batch(shards, device):
    engine = shardkit.load(shards, device=device)
    torch.manual_seed(dist.get_rank())
    outputs = []
    for do_sample in (False, True):
        config = GenerationConfig(max_new_tokens=NEW_TOKEN_COUNT, do_sample=do_sample)
        config.repetition_penalty = 3.0 if do_sample else None
        results = engine.generate_batch(PROMPTS, config)
        outputs.append([result.generated_tokens for result in results.values()])
    input_ids = torch.tensor(PROMPTS[:1], device=engine.device)
    later_output = engine.generate(input_ids, max_new_tokens=NEW_TOKEN_COUNT)
    mismatch = get_error_message(engine.generate_batch, [[5, dist.get_rank()]])
    return *outputs, later_output[0, -NEW_TOKEN_COUNT:].tolist(), mismatch


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_generate_batch_with_uneven_kv_heads(device, backend, checkpoint, make_shards, ranks):
    source = checkpoint("llama", **UNEVEN_HEADS)
    first, second = ranks(2, backend).run(call_generate_batch, make_shards(source, 2), device)
    assert first == second
    greedy, sampled, later_output, mismatch = first
    assert greedy == generate_reference(load_reference_model(source), PROMPTS) != sampled
    assert later_output == greedy[0]
    assert "generate_batch() with different values" in mismatch


def test_generate_batch_at_tp_1(checkpoint):
    source = checkpoint("gemma3")
    results = shardkit.load(source, device="cpu").generate_batch(
        PROMPTS, max_new_tokens=NEW_TOKEN_COUNT
    )
    expected = generate_reference(load_reference_model(source), PROMPTS)
    assert [result.generated_tokens for result in results.values()] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 3.0, "do_sample": True, "top_k": 1},
    ],
)
def test_generate_batch_applies_processors_that_read_earlier_tokens(settings, checkpoint):
    model = load_reference_model(checkpoint("gemma2"))
    plain = generate_reference(model, PROMPTS)
    model.generation_config.update(**settings)
    engine = shardkit.load(checkpoint("gemma2"), device="cpu")
    engine.generation_config.update(**settings)
    results = engine.generate_batch(PROMPTS, max_new_tokens=NEW_TOKEN_COUNT)
    actual = [result.generated_tokens for result in results.values()]
    assert actual == generate_reference(model, PROMPTS) != plain


def get_generate_batch_error(source):
    return get_error_message(shardkit.load(source, device="cpu").generate_batch, PROMPTS)


def test_generate_batch_rejects_bloom(checkpoint, ranks):
    for message in ranks(2).run(get_generate_batch_error, checkpoint("bloom")):
        assert "Call generate() with a padded batch" in message


@torch.no_grad()
def load_batcher(source, *, context_length=256, cache_tokens=1024, **generation_settings):
    engine = shardkit.load(source, device="cpu")
    engine.generation_config.update(**generation_settings)
    return create_batcher(
        engine.module, engine.communicator, context_length=context_length, cache_tokens=cache_tokens
    )


def create_sequences(prompts, count=NEW_TOKEN_COUNT, **fields):
    return [
        Sequence(sequence_id=str(index), prompt_ids=prompt, max_new_tokens=count, **fields)
        for index, prompt in enumerate(prompts)
    ]


@torch.no_grad()
def run_sequences(batcher, sequences, *, initial_count=None):
    """After the first `initial_count` sequences, one arrives at each step."""
    arrivals = iter(sequences)

    def add_next(*_):
        if sequence := next(arrivals, None):
            batcher.add_sequence(sequence)

    for _ in range(initial_count or len(sequences)):
        add_next()
    while batcher.sequences:
        batcher.run_batch(add_next)
    return [sequence.token_ids for sequence in sequences]


def run_batcher(source, **settings):
    batcher = load_batcher(source, **settings)
    token_ids = run_sequences(batcher, create_sequences(PROMPTS), initial_count=2)
    return isinstance(batcher, ContinuousBatcher), token_ids


CONTINUOUS_MODELS = ["gpt2", "gemma2", "gpt_oss", "deepseek_v3", "mixtral"]
PADDED_MODELS = ["bloom", "gpt_neo", "t5"]


@pytest.mark.parametrize("name", CONTINUOUS_MODELS + PADDED_MODELS)
def test_batcher_matches_reference(name, checkpoint, ranks):
    expected = generate_reference(load_reference_model(checkpoint(name)), PROMPTS)
    results = ranks(2).run(run_batcher, checkpoint(name))
    assert results == [(name in CONTINUOUS_MODELS, expected)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"whisper", "mistral_large4_text"}))
def test_batcher_matches_reference_for_every_tiny_model(name, checkpoint):
    model = load_reference_model(checkpoint(name))
    if not model.can_generate():
        pytest.skip("The model does not generate.")
    assert run_batcher(checkpoint(name))[1] == generate_reference(model, PROMPTS)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_logits_processors_of_the_generation_config_apply(name, checkpoint):
    model = load_reference_model(checkpoint(name))
    plain = generate_reference(model, PROMPTS)
    settings = {"repetition_penalty": 3.0, "suppress_tokens": [plain[0][0]]}
    model.generation_config.update(**settings)
    assert (
        run_batcher(checkpoint(name), **settings)[1] == generate_reference(model, PROMPTS) != plain
    )


def test_model_that_mixes_tokens_outside_attention_gets_padded_batches(checkpoint):
    engine = shardkit.load(checkpoint("llama"), device="cpu")
    engine.module.model.norm.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with torch.no_grad():
        batcher = create_batcher(
            engine.module, engine.communicator, context_length=256, cache_tokens=None
        )
    assert not isinstance(batcher, ContinuousBatcher)
    assert engine.config._attn_implementation == "sdpa"


def test_model_that_raises_in_a_packed_batch_gets_padded_batches(ranks, tmp_path):
    """Nemotron's layers drop the keyword arguments that the paged cache needs."""
    build_tiny_model("nemotron").save_pretrained(tmp_path)
    expected = generate_reference(load_reference_model(tmp_path), PROMPTS)
    assert ranks(2).run(run_batcher, tmp_path) == [(False, expected)] * 2


def test_padded_sequences_continue_past_the_shared_context_length(checkpoint):
    source = checkpoint("gpt_neo", max_position_embeddings=74)
    sequences = create_sequences(PROMPTS[:2], 20)
    sequences[0].max_new_tokens = 4
    actual = run_sequences(load_batcher(source, context_length=74), sequences)
    assert actual[1:] == generate_reference(load_reference_model(source), PROMPTS[1:2], 20)


def test_video_placeholder_without_a_video_rejects_only_its_sequence(tmp_path):
    model = build_multimodal_model("qwen3_vl")
    model.save_pretrained(tmp_path)
    inputs = make_multimodal_inputs(model)
    inputs["input_ids"][0, -1] = model.config.video_token_id
    inputs["mm_token_type_ids"][0, -1] = 2  # The processor's type for a video.
    invalid, valid = create_sequences(PROMPTS[2:])
    invalid.image_inputs = inputs
    batcher = load_batcher(tmp_path)
    with pytest.raises(RejectedInputError) as caught:
        run_sequences(batcher, [invalid, valid])
    assert caught.value.sequences == [invalid]
    run_sequences(batcher, [])
    assert [valid.token_ids] == generate_reference(model.eval(), PROMPTS[3:])


def test_preempted_sequences_resume_and_survive_a_cancellation(checkpoint):
    source = checkpoint("llama")
    prompts = [[token_id, *PROMPTS[0][:59]] for token_id in range(2, 6)]
    expected = generate_reference(load_reference_model(source), prompts, 12)
    batcher = load_batcher(source, cache_tokens=256)
    assert run_sequences(batcher, create_sequences(prompts, 12)) == expected

    sequences = create_sequences(prompts, 12)
    for sequence in sequences:
        batcher.add_sequence(sequence)
    scheduler = batcher._scheduler.batch_processor.scheduler
    with torch.no_grad():
        while not scheduler.block_new_requests:
            batcher.run_batch(lambda *_: None)
    assert batcher.get_cache_usage() > 0.5
    for sequence_id in list(scheduler.active_requests):
        batcher.remove_sequence(sequence_id)
    assert batcher.get_cache_usage() == 0
    waiting = list(batcher.sequences.values())
    run_sequences(batcher, [])
    assert waiting
    assert all(each.token_ids == expected[int(each.sequence_id)] for each in waiting)


def test_samples_follow_temperature_and_top_p(checkpoint):
    source = checkpoint("llama")
    sequences = create_sequences([[5]] * 1000, 1)
    for seed, sequence in enumerate(sequences):
        sequence.sampling = SamplingParameters(temperature=0.4, top_p=0.6, seed=seed)
    samples = torch.tensor(run_sequences(load_batcher(source, cache_tokens=16384), sequences))
    logits = load_reference_model(source)(torch.tensor([[5]])).logits[:, -1].detach()
    expected = TopPLogitsWarper(0.6)(None, logits / 0.4).softmax(-1)[0]
    frequencies = samples.flatten().bincount(minlength=len(expected)) / len(samples)
    assert 1 < expected.count_nonzero() < 30
    assert torch.equal(frequencies > 0, expected > 0)
    assert (frequencies - expected).abs().max() < 0.04


def size_cache_with_little_memory(source):
    free_bytes = (12 + 4 * dist.get_rank()) << 20
    memory = MemoryInfo("host", "the host", free_bytes)
    with mock.patch.object(cache_size, "get_host_memory", return_value=memory):
        batcher = load_batcher(source, context_length=100_000, cache_tokens=None)
        error = get_error_message(load_batcher, source, cache_tokens=100_000)
    cache = batcher._scheduler.batch_processor.cache
    return batcher.context_length, cache.cache_tensor.nbytes, error


def test_ranks_share_the_host_memory_and_agree_on_the_cache_size(checkpoint, ranks):
    results = ranks(2).run(size_cache_with_little_memory, checkpoint("llama", **UNEVEN_HEADS))
    lengths, byte_counts, errors = zip(*results, strict=True)
    assert 256 < lengths[0] == lengths[1]
    assert byte_counts[0] != byte_counts[1]
    assert sum(byte_counts) < (12 << 20) / 4
    assert all("100,000 tokens does not fit" in error for error in errors)
