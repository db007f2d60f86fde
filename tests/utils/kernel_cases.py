"""Test cases for the fused layers. They run in rank processes, on a GPU or with `fake_op`."""

import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

from tests.utils.decode_graphs import record_replays
from tests.utils.models import compute_logit_error, load_reference_model, make_prompts
from tests.utils.reference import get_error_message

FUSED = "fused kernels"
TP_LAYERS = "TP layers"
NEW_TOKENS = 8
RETURN_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


class ErrorScorer:
    """Divides the engine's logit error against fp32 by that of transformers in the same dtype."""

    def __init__(self, source, engine):
        self.device = engine.module.device
        self.rank = engine.tp_rank
        self.fp32_reference = load_reference_model(source).to(self.device)
        self.baseline = load_reference_model(source, engine.module.dtype).to(self.device)

    def compute_max_ratio(self, inputs, sequences, logits):
        if self.rank:  # The other ranks' tokens are compared with rank 0's.
            return None
        start = inputs["input_ids"].shape[1]

        def force_token(ids, scores):
            forced = torch.full_like(scores, -torch.inf)
            return forced.scatter_(1, sequences[:, ids.shape[1], None], 0)

        settings = {"max_new_tokens": sequences.shape[1] - start, "logits_processor": [force_token]}
        # Exclude cuDNN, whose per-step planning would dominate the test time.
        with sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        ):
            fp32_logits, baseline_logits = (
                model.generate(**inputs, **settings, **RETURN_LOGITS).logits
                for model in (self.fp32_reference, self.baseline)
            )
        steps = zip(logits, baseline_logits, fp32_logits, strict=True)
        ratios = [
            compute_logit_error(actual, expected) / compute_logit_error(baseline, expected)
            for actual, baseline, expected in steps
        ]
        return torch.tensor(ratios).max().item()  # Unlike Python's max, this propagates NaN.


def decode(engine, scorer, lengths, **settings):
    inputs = make_prompts(lengths, scorer.device)
    paths = []
    hook = engine.module.register_forward_hook(lambda *_: paths.append(engine.last_path))
    with record_replays() as replays:
        output = engine.generate(**inputs, max_new_tokens=NEW_TOKENS, **settings, **RETURN_LOGITS)
    hook.remove()
    logits = output.logits
    if "num_beams" in settings:
        logits = [rows[beams] for rows, beams in zip(logits, output.beam_indices.T, strict=True)]
    return {
        "ratio": scorer.compute_max_ratio(inputs, output.sequences, logits),
        "paths": paths,
        "replay_count": len(replays),
        "tokens": output.sequences.tolist(),
    }


def resume_from_user_cache(engine, scorer):
    """Cache a prefix, run an unrelated call, then continue from a copy of the cache."""
    inputs = make_prompts([14, 14], scorer.device)
    cache = DynamicCache()
    engine(input_ids=inputs["input_ids"][:, :9], past_key_values=cache, use_cache=True)
    engine.generate(**make_prompts([5], scorer.device), max_new_tokens=2)
    return decode(engine, scorer, [14, 14], past_key_values=copy.deepcopy(cache))


def run_cases(load, source, shards, other_source, other_shards, long_prompt_length):
    """Return each case's maximum error ratio, `last_path` per forward pass, and tokens."""
    engine = load(shards, kernel_inject=True)
    scorer = ErrorScorer(source, engine)
    results = {
        "one prompt": decode(engine, scorer, [9]),
        "one-token prompt": decode(engine, scorer, [1]),
        "left-padded batch": decode(engine, scorer, [12, 3, 1]),
        "larger batch": decode(engine, scorer, [12, 3, 1, 7, 7, 20, 2, 9]),
        "longer prompt": decode(engine, scorer, [long_prompt_length, 40]),
        "one-token batch": decode(engine, scorer, [1, 1]),
        "sampling": decode(engine, scorer, [6, 4], do_sample=True),
        "beam search": decode(engine, scorer, [6, 4], num_beams=3),
        "user cache": resume_from_user_cache(engine, scorer),
    }
    other_engine = load(other_shards, kernel_inject=True)
    results["second model"] = decode(other_engine, ErrorScorer(other_source, other_engine), [8, 5])

    def run_other_engine(_ids, scores):
        other_engine.generate(**make_prompts([4, 30], scorer.device), max_new_tokens=2)
        return scores

    results["interleaved models"] = decode(
        engine, scorer, [8, 5], logits_processor=[run_other_engine]
    )
    with torch.inference_mode():
        results["inference mode"] = decode(engine, scorer, [8, 5, 2, 2, 6])
    results["after inference mode"] = decode(engine, scorer, [3, 5, 9, 2, 6])
    return results


def assert_cases_pass(results):
    for case, result in results[0].items():
        assert result["ratio"] <= 2, case
        assert set(result["paths"]) == {FUSED}, case
        assert all(other[case]["tokens"] == result["tokens"] for other in results), case


class Adapter(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs) * 2


def run_fallback_cases(load, source, shards):
    """Return each unsupported call's result by default, and its error with kernel_inject=True."""
    engine, strict_engine = (
        load(shards, kernel_inject=mode, max_tokens=16) for mode in (None, True)
    )
    scorer = ErrorScorer(source, engine)
    calls = {
        "max_tokens=16": ([20], {}),
        "StaticCache": ([6], {"cache_implementation": "static", "disable_compile": True}),
        "output_attentions": ([6], {"output_attentions": True}),
    }
    results = {
        name: decode(engine, scorer, lengths, **settings)
        | {"strict_error": get_error_message(decode, strict_engine, scorer, lengths, **settings)}
        for name, (lengths, settings) in calls.items()
    }
    for model in (engine.module, strict_engine.module, scorer.fp32_reference, scorer.baseline):
        attention = model.model.layers[1].self_attn
        attention.v_proj = Adapter(attention.v_proj)
    strict_result = {"strict_error": get_error_message(decode, strict_engine, scorer, [6])}
    return results | {"changed after loading": decode(engine, scorer, [6]) | strict_result}


def assert_fallback_cases_pass(results):
    for reason, result in results[0].items():
        assert result["ratio"] <= 2, reason
        assert result["paths"][0] == TP_LAYERS, reason
        assert reason in result["strict_error"]
    # Only the prompt exceeds max_tokens: decoding uses the fused kernels, with the same cache.
    assert set(results[0]["max_tokens=16"]["paths"][1:]) == {FUSED}


def compute_hidden_state_errors(load, source, shards):
    """The kernels work in place, but must not overwrite inputs_embeds or the hidden states."""
    engine = load(shards, kernel_inject=True)
    reference = load_reference_model(source).to(engine.module.device)
    input_ids = make_prompts([9], reference.device)["input_ids"]
    embeddings = reference.get_input_embeddings()(input_ids).detach()
    inputs_embeds = embeddings.to(engine.module.dtype)
    original_embeds = inputs_embeds.clone()
    actual = engine(inputs_embeds=inputs_embeds, output_hidden_states=True).hidden_states
    expected = reference(inputs_embeds=embeddings, output_hidden_states=True).hidden_states
    assert engine.last_path == FUSED and torch.equal(inputs_embeds, original_embeds)
    return [compute_logit_error(*pair) for pair in zip(actual, expected, strict=True)]
