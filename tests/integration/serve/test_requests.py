"""Requests to one shared server."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest
import torch

from shardkit.serving.http.settings import MAX_BODY_BYTES
from tests.integration.serve.utils import (
    API_KEY,
    CONTEXT_LENGTH,
    TOOLS,
    assert_replies_match,
    build_llama,
    create_image_message,
)
from tests.utils.chat_models import (
    CHAT_TEMPLATE,
    Reference,
    create_messages,
    save_chat_checkpoint,
)
from tests.utils.daemon import wait_until
from tests.utils.server import (
    MESSAGES,
    MODEL_NAME,
    get_reply,
    kill_rank,
    open_long_stream,
    run_server,
    send_chat,
    wait_until_idle,
)

MAX_QUEUE_LENGTH = 40

# The client marks its text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def shared_server(daemon, llama_shards):
    options = ["--enable-reload", f"--max-queue-length={MAX_QUEUE_LENGTH}"]
    with run_server(llama_shards, *options, api_key=API_KEY) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Each test must leave it idle, without a restart, a traceback, a prompt or a key."""
    log_length = len(shared_server.log)
    yield shared_server
    wait_until_idle(shared_server)
    log = shared_server.log[log_length:]
    assert not any(text in log for text in ("Restarting", "Traceback", "w5", API_KEY)), log


def send_completion(server, prompt, **options):
    options = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 12} | options
    return server.client.completions.create(prompt=prompt, **options)


def test_concurrent_replies_match_transformers(server, reference):
    assert_replies_match(server, reference, 16)


def test_server_process_does_not_import_torch(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "without the daemon" not in server.log


def test_models_usage_and_metrics(server, reference):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (MODEL_NAME, CONTEXT_LENGTH)
    assert server.client.models.retrieve(MODEL_NAME) == model
    token_count = server.get_metric("generated_tokens_total")
    response = send_chat(server, n=2)
    prompt_length = len(reference.encode_chat(MESSAGES))
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (
        prompt_length,
        prompt_length + 24,
    )
    assert [(each.index, each.finish_reason, each.message.role) for each in response.choices] == [
        (index, "length", "assistant") for index in range(2)
    ]
    assert server.get_metric("generated_tokens_total") == token_count + 24
    *_, last = send_chat(server, n=2, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], response.usage)


def test_completions_continue_text_and_token_ids(server, reference):
    prompts = [[5, 6], [7]]
    expected = [
        reference.tokenizer.decode(each + reference.generate_tokens(each, 12)) for each in prompts
    ]
    texts = ["w5 w6", "w7"]
    for prompt in (prompts, texts):
        choices = send_completion(server, prompt, n=2).choices
        actual = [texts[each.index // 2] + each.text for each in choices]
        assert actual == [expected[0], expected[0], expected[1], expected[1]]
    chunks = send_completion(server, [7], stream=True)
    assert "w7" + "".join(chunk.choices[0].text for chunk in chunks) == expected[1]


def test_stop_string_ends_the_reply_across_tokens(server, reference):
    text = reference.generate_reply(MESSAGES, 12)
    words = text.split()
    stop = f"{words[4][1:]} {words[5][:2]}"
    assert get_reply(server, stream=True, stop=stop) == text[: text.index(stop)]
    response = send_chat(server, stop=["absent", stop], max_tokens=None)
    assert response.choices[0].message.content == text[: text.index(stop)]
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("stop", 6)


def test_seed_reproduces_samples_in_any_batch(server):
    def sample_texts(**options):
        choices = send_chat(server, temperature=1, top_p=0.9, n=3, **options).choices
        return [choice.message.content for choice in choices]

    texts = sample_texts(seed=1)
    with open_long_stream(server, temperature=1):
        assert sample_texts(seed=1) == texts
    assert len({*texts, *sample_texts(seed=2), *sample_texts(), *sample_texts()}) == 12
    assert get_reply(server, temperature=1, top_p=0) == get_reply(server, temperature=1e-300)


def test_logprobs_match_transformers(server, reference):
    prompt_ids = reference.encode_chat(MESSAGES)
    response = send_chat(server, temperature=0.7, seed=0, logprobs=True, top_logprobs=3)
    entries = response.choices[0].logprobs.content
    token_ids = reference.tokenizer.convert_tokens_to_ids([each.token.strip() for each in entries])
    logits = reference.model(torch.tensor([prompt_ids + token_ids[:-1]])).logits
    expected = logits[0, -12:].detach().log_softmax(-1)
    actual = torch.tensor([each.logprob for each in entries])
    torch.testing.assert_close(actual, expected[range(12), token_ids])
    top = torch.tensor([[other.logprob for other in each.top_logprobs] for each in entries])
    torch.testing.assert_close(top, expected.topk(3).values)

    (choice,) = send_completion(server, prompt_ids, temperature=0.7, seed=0, logprobs=0).choices
    assert choice.logprobs.token_logprobs == pytest.approx(actual.tolist(), abs=1e-5)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_tool_calls_are_parsed_and_accepted_back(server, reference):
    options = {"messages": MESSAGES, "tools": TOOLS, "max_tokens": 1}
    message = send_chat(server, **options).choices[0].message
    with server.client.chat.completions.stream(
        model=MODEL_NAME, temperature=0, **options
    ) as stream:
        *_, last = (event for event in stream if event.type == "chunk")
    for (call,) in (message.tool_calls, last.snapshot.choices[0].message.tool_calls):
        assert (call.function.name, json.loads(call.function.arguments)) == ("w8", {"city": "w9"})
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "w11"}
    expected = reference.generate_tokens([3, 5, 6, 7, 3, 9, 3, 11, 4], 12)
    reply = get_reply(server, [*MESSAGES, message, result], tools=TOOLS, tool_choice="none")
    assert reply == reference.tokenizer.decode(expected)


BAD_REQUESTS = [
    ({"frequency_penalty": 0.5, "logit_bias": {"5": 1}}, "frequency_penalty: Not implemented"),
    ({"response_format": {"type": "json_object"}}, "response_format: Not implemented"),
    ({"top_k": 5}, "top_k: Not implemented"),
    ({"stream_options": {"other": 1}}, "stream_options.other: Not implemented"),
    ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice: Input should be"),
    ({"temperature": -1}, "temperature: Input should be"),
    ({"temperature": float("nan")}, "temperature: Input should be"),
    ({"max_tokens": 0}, "max_tokens: Input should be"),
    ({"stop": [""]}, "stop.0: String should"),
    ({"top_logprobs": 2}, "top_logprobs requires"),
    ({"messages": []}, "messages: List should"),
    ({"messages": create_messages([{"type": "input_audio"}])}, "messages.0.content.0.type"),
    ({"messages": create_messages("\ud800")}, "Invalid JSON"),
    ({"messages": [*MESSAGES, {"role": "system", "content": "w5"}]}, "chat template"),
    ({"messages": create_image_message("data:image/png;base64,AAAA")}, "takes no images"),
    ({"max_tokens": CONTEXT_LENGTH}, "context length of 60,000"),
    ({"prompt": "w5 " * CONTEXT_LENGTH}, "context length of 60,000"),
    ({"prompt": [5, 211]}, "vocab_size is 211"),
    ({"prompt": [5, -1]}, "prompt.1"),
    ({"prompt": ""}, "empty"),
    ({"prompt": "w5", "echo": True}, "echo: Not implemented"),
    ({"prompt": ["w5"] * 2, "n": 65}, "exceed 128 choices"),
]


def test_bad_requests_do_not_affect_a_running_one(server, reference):
    with send_chat(server, stream=True, max_tokens=None) as stream:
        for fields, expected_text in BAD_REQUESTS:
            is_chat = "prompt" not in fields
            body = json.dumps({"messages": MESSAGES} | fields if is_chat else fields).encode()
            path = "/v1/chat/completions" if is_chat else "/v1/completions"
            status, text = server.send_request(path, body)
            assert (status, expected_text in json.loads(text)["error"]["message"]) == (400, True), (
                text
            )
        assert server.send_request("/v1/completions", b"{")[0] == 400
        with pytest.raises(openai.APIStatusError, match=r"413.*exceeds 16,777,216 bytes"):
            send_completion(server, "w" * MAX_BODY_BYTES)
        with pytest.raises(openai.NotFoundError, match="this server has 'model'"):
            send_chat(server, model="other")
        text = "".join(next(stream).choices[0].delta.content for _ in range(30))
    assert text == reference.generate_reply(MESSAGES, 30)


def test_default_values_of_unimplemented_parameters_are_accepted(server):
    options = {"presence_penalty": 0.0, "logit_bias": {}, "user": "a", "stop": None, "audio": None}
    options |= {"metadata": {"a": "b"}, "prompt_cache_key": "a", "service_tier": "auto"}
    assert get_reply(server, **options) == get_reply(server)


def test_image_url_is_not_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/image.png"
        with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
            send_chat(server, create_image_message(url))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_every_endpoint_but_health_needs_the_key(server):
    send = partial(server.send_request, api_key=API_KEY + "0")
    assert send("/health")[0] == 200
    assert {send(path)[0] for path in ("/metrics", "/v1/models", "/v1/models/model")} == {401}
    paths = ("/v1/completions", "/v1/chat/completions", f"/reload?key={API_KEY}")
    assert {send(path, b"{}")[0] for path in paths} == {401}


def test_disconnect_cancels_only_its_request(server):
    body = json.dumps({"prompt": "w5", "max_tokens": CONTEXT_LENGTH - 1})
    with open_long_stream(server) as survivor:
        with (
            open_long_stream(server),
            socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection,
        ):
            connection.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {API_KEY}\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            wait_until(lambda: server.get_metric("sequences") == 3)
            assert server.get_metric("cache_usage_ratio") > 0
        wait_until(lambda: server.get_metric("sequences") == 1)
        token_count = server.get_metric("generated_tokens_total")
        wait_until(lambda: server.get_metric("generated_tokens_total") > token_count)
        assert next(survivor).choices[0].finish_reason is None


def test_full_queue_gets_429(server):
    with open_long_stream(server, n=MAX_QUEUE_LENGTH - 1):
        with pytest.raises(openai.RateLimitError, match="holds 39 of 40 choices"):
            send_chat(server, n=2)
        assert get_reply(server)


def test_idle_server_does_not_spin(server):
    processes = server.list_processes()
    assert len(processes) == 3
    start_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(2.5)
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - start_seconds < 0.2
    assert get_reply(server)


def send_reload(server, shards):
    return server.send_request("/reload", json.dumps({"shards": str(shards)}).encode())


@pytest.fixture(scope="module")
def fine_tune(make_session_directory):
    """It has other weights, and another chat template."""
    model = build_llama()
    model.model.layers[0].self_attn.v_proj.weight.neg_()
    template = CHAT_TEMPLATE.replace("w4", "w12")
    return save_chat_checkpoint(model, make_session_directory("tuned"), chat_template=template)


def test_reload_waits_for_open_requests_and_survives_a_restart(
    shared_server, reference, llama_shards, fine_tune, make_shards, checkpoint_with_tokenizer
):
    server = shared_server
    messages = create_messages("w5 w6 w7 " * 50)  # It fills pages of the prefix cache.
    old_text = reference.generate_reply(messages, 12)
    new_text = Reference(fine_tune).generate_reply(messages, 12)
    for shards in ("/missing", checkpoint_with_tokenizer):
        assert send_reload(server, shards)[0] == 400
    assert get_reply(server, messages) == old_text != new_text
    new_shards = make_shards(fine_tune, 2)
    with ThreadPoolExecutor() as threads:
        with open_long_stream(server):
            reload = threads.submit(send_reload, server, new_shards)
            wait_until(lambda: f"Reloading from {new_shards}" in server.log)
            deferred_reply = threads.submit(get_reply, server, messages)
            wait_until(lambda: server.get_metric("queue_length") == 2 or reload.done())
            assert not reload.done()
        assert reload.result()[0] == 200
        assert deferred_reply.result() == new_text
    for rank in (0, 1):
        kill_rank(server, rank)
        assert get_reply(server, messages) == new_text
    assert send_reload(server, llama_shards)[0] == 200
    assert get_reply(server, messages) == old_text
