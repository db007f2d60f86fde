"""`generate` and `chat`. Most tests fork their ranks from one daemon, to skip the imports."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, WhisperConfig

import shardkit
from shardkit import ShardkitError
from shardkit.utils.logger import escape_control_characters
from tests.utils.chat import create_message, generate_reference, save_chat_checkpoint
from tests.utils.daemon import COMMAND, run_cli, run_daemon, wait_for_process_status, wait_until
from tests.utils.files import edit_config, read_directory
from tests.utils.models import load_reference_model
from tests.utils.terminal import start_in_terminal


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with run_daemon():
        yield


@pytest.fixture(scope="module")
def chat_checkpoint(make_session_directory):
    directory = make_session_directory("chat")
    save_chat_checkpoint(directory)
    return directory


@pytest.fixture(scope="module")
def chat_shards(chat_checkpoint, make_shards):
    return make_shards(chat_checkpoint, 2)


def test_checkpoint_on_the_hub_streams_complete_characters(chat_checkpoint, hub, run):
    hub.add("org/model", read_directory(chat_checkpoint))
    options = ["--tp=2", "--chat", "--max-new-tokens=40", "--prompt=é", "--prompt=日本"]
    texts = [
        generate_reference(chat_checkpoint, [create_message(text)], 40) for text in ("é", "日本")
    ]
    expected = "".join(f"{text}\n" for text in texts)
    assert re.search("[\x00-\x08\x0b-\x1f]", expected) and re.search("[\xa0-\ud7ff]", expected)
    output = run("shardkit", "generate", "org/model", *options)
    assert output == escape_control_characters(expected)


def test_text_is_streamed_from_resharded_weights(chat_checkpoint, chat_shards, capfd):
    expected = generate_reference(chat_checkpoint, "abc", 12)
    capfd.readouterr()
    stream = mock.Mock(wraps=io.StringIO())
    result = shardkit.generate(chat_shards, "abc", tp=3, stream=stream, max_new_tokens=12)
    assert result.text == expected
    assert stream.getvalue() == escape_control_characters(result.text) + "\n"
    assert stream.flush.call_count > 4
    notice, hint, path = capfd.readouterr().err.splitlines()
    assert "Pass --chat" in notice and "Resharding from TP 2" in hint and "at TP 3" in path


def test_prompt_file_gives_json_lines_in_order(chat_checkpoint, chat_shards, tmp_path):
    prompts = ["a long first prompt", "é", "日本語", " b ", "c\u2028d"]
    (tmp_path / "prompts.txt").write_text("\ufeff" + "\r\n".join(prompts) + "\r\n\r\n")
    options = ["--prompt-file=prompts.txt", "--batch-size=3", "--chat"]
    result = run_cli("generate", chat_shards, *options, cwd=tmp_path)
    assert [
        (row["prompt"], row["text"]) for row in map(json.loads, result.stdout.splitlines())
    ] == [
        (prompt, generate_reference(chat_checkpoint, [create_message(prompt)], 32))
        for prompt in prompts
    ]
    assert "--chat" not in result.stderr


@pytest.mark.parametrize(
    ("line", "message"), [(b"w1 " * 300, "line 4: The prompt's 300 tokens"), (b"\xff", "line 4 is")]
)
def test_results_precede_the_error_of_a_later_line(line, message, checkpoint_with_tokenizer):
    """The pipe stays open, so this also requires that input is read one batch at a time."""
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"w1\nw2\n")
        results = shardkit.generate(
            checkpoint_with_tokenizer, prompt_file=f"/dev/fd/{reader}", batch_size=2
        )
        assert next(results).prompt == "w1"
        pipe.write(b"w3\n" + line + b"\n")
        assert [next(results).prompt for _ in range(2)] == ["w2", "w3"]
        with pytest.raises(ShardkitError, match=message):
            next(results)
    wait_until(lambda: shardkit.daemon("status").job_count == 0)


def test_sigterm_ends_generate_and_its_ranks(chat_shards):
    command = [*COMMAND, "generate", chat_shards, "--prompt-file=-", "--batch-size=1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"a\n")
        assert json.loads(process.stdout.readline())["prompt"] == "a"
        process.terminate()
        assert process.wait(timeout=120) == -signal.SIGTERM
    wait_until(lambda: shardkit.daemon("status").job_count == 0)


def test_closed_output_ends_generate_without_a_traceback(chat_shards):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "generate", chat_shards, "--chat", "--prompt=a"]
    with open(writer) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0 and "Traceback" not in result.stderr


def test_trusted_code_that_the_shards_omit_is_not_imported(chat_checkpoint, tmp_path):
    source = shutil.copytree(chat_checkpoint, tmp_path / "source")
    edit_config(source, auto_map={"AutoModelForCausalLM": "missing.LlamaForCausalLM"})
    shardkit.convert(source, tmp_path / "out", 1)
    result = shardkit.generate(tmp_path / "out", "a", max_new_tokens=4, trust_remote_code=True)
    assert result.text == generate_reference(chat_checkpoint, "a", 4)


def test_unusable_model_is_rejected_before_loading(checkpoint_with_tokenizer, tmp_path):
    shutil.copytree(checkpoint_with_tokenizer, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"corrupt")
    with pytest.raises(ShardkitError, match="no chat template"):
        shardkit.chat(tmp_path)
    with pytest.raises(ShardkitError, match="no chat template"):
        shardkit.generate(tmp_path, "w1", chat=True)
    WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(ShardkitError, match="generates from input_features"):
        shardkit.generate(tmp_path, "w1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 0}, "tp is 0"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"prompt_file": "prompts.txt"}, "Both prompt and prompt_file"),
    ],
)
def test_invalid_option_is_rejected(options, message, chat_shards):
    with pytest.raises(ShardkitError, match=message):
        shardkit.generate(chat_shards, "a", **options)


def test_piped_conversation_matches_reference(chat_checkpoint, chat_shards):
    system = create_message("s", "system")
    first = generate_reference(chat_checkpoint, [system, create_message("é")], 8)
    history = [system, create_message("é"), create_message(first, "assistant"), create_message("b")]
    replies = [first, generate_reference(chat_checkpoint, history, 8), first]
    lines = ["\ufeffé", "", "b", "/clear", "é", "x" * 300, "unanswered"]
    options = ["--system=s", "--max-new-tokens=8"]
    result = run_cli("chat", chat_shards, *options, input="\r\n".join(lines))
    assert result.stdout == escape_control_characters("".join(f"{each}\n" for each in replies))
    assert result.returncode == 1 and "context length of 256" in result.stderr.splitlines()[-1]
    assert result.stderr.count("Running") == 1 and "reached --max-new-tokens" in result.stderr


def test_terminal_conversation_survives_ctrl_c(tmp_path):
    save_chat_checkpoint(tmp_path, eos_token_id=None, max_position_embeddings=100_000)
    command = [*COMMAND, "chat", tmp_path, "--tp=2", "--max-new-tokens=90000"]
    expected = escape_control_characters(generate_reference(tmp_path, [create_message("é")], 24))[
        :8
    ]
    with start_in_terminal(command) as terminal:
        terminal.read_until(">>> ")
        terminal.write("discarded")
        terminal.read_until("discarded")
        # Python's readline module handles SIGINT only if the signal interrupts its `select` call.
        wait_for_process_status(terminal.process.pid, psutil.STATUS_SLEEPING)
        terminal.write("\x03")
        for _ in range(2):
            terminal.read_until(">>> ")
            terminal.write("é\n")
            terminal.read_until(expected)  # The reply is still being generated.
            terminal.write("\x03")
            terminal.read_until(">>> ")
            terminal.write("/clear\n")
        terminal.read_until(">>> ")
        terminal.write("\x04")
        assert terminal.process.wait(timeout=120) == 0


def test_conversation_continues_after_a_rejected_message(chat_checkpoint, monkeypatch, caplog):
    lines = iter(["x" * 300, "y" * 240, "z", "/clear", "a"])
    monkeypatch.setattr("shardkit.serving.conversation._read_terminal_lines", lambda: lines)
    monkeypatch.setattr("sys.stdin", mock.Mock(isatty=lambda: True))
    reply = generate_reference(chat_checkpoint, [create_message("a")], 20)
    messages = shardkit.chat(chat_checkpoint, max_new_tokens=20)
    assert messages == [create_message("a"), create_message(reply, "assistant")]
    assert caplog.text.count("context length of 256") == 2
    assert "The reply reached the model's context length" in caplog.text


@pytest.mark.hub
@pytest.mark.slow
def test_real_model_chats_as_transformers_does(tmp_path):
    model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = ["Translate to French: the summer was hot", "Repeat: 日本語 🙂", "Hi"]
    options = [model_id, "--tp=2", "--dtype=float32", "--max-new-tokens=24"]
    replies = [generate_reference(model_id, [create_message(prompt)], 24) for prompt in prompts]
    result = run_cli("generate", *options, "--chat", "--prompt-file=-", input="\n".join(prompts))
    assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == replies
    messages = []
    for prompt in prompts:
        messages.append(create_message(prompt))
        reply = generate_reference(model_id, messages, 24)
        messages.append(create_message(reply, "assistant"))
    result = run_cli("chat", *options, input="\n".join(prompts))
    assert result.stdout == "".join(f"{message['content']}\n" for message in messages[1::2])
    assert not result.stdout.isascii()


def test_generate_stops_at_configured_stop_strings(checkpoint_with_tokenizer, tmp_path):
    source = shutil.copytree(checkpoint_with_tokenizer, tmp_path / "source")
    for path in source.glob("tokenizer*"):
        path.unlink()
    alphabet = [chr(code) for code in range(0x100, 0x100 + 204)]
    vocabulary = {text: index for index, text in enumerate(["?", *"abcdef", *alphabet])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(source)
    input_ids = torch.tensor([[1, 2, 3]])
    reference_tokens = (
        load_reference_model(source).generate(input_ids, max_new_tokens=8)[0, 3:].tolist()
    )
    settings = {"stop_strings": [tokenizer.decode(reference_tokens[2])]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    shardkit.convert(source, tmp_path / "out", 2)
    (result,) = shardkit.generate(tmp_path / "out", ["abc"], max_new_tokens=8)
    assert result.token_ids == reference_tokens[: reference_tokens.index(reference_tokens[2]) + 1]


@pytest.mark.parametrize("prompt", [[], [1, 2], None])
def test_non_string_prompt_is_rejected(prompt, shards):
    with pytest.raises(ShardkitError, match="non-empty list of strings"):
        shardkit.generate(shards, prompt)


def test_seeded_sampling_is_deterministic(checkpoint_with_tokenizer, make_shards):
    reference = load_reference_model(checkpoint_with_tokenizer)
    greedy_tokens = reference.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:].tolist()
    first, second = (
        shardkit.generate(
            make_shards(checkpoint_with_tokenizer, 1),
            "w5 w6 w7",
            max_new_tokens=6,
            temperature=5,
            seed=1,
        )
        for _ in range(2)
    )
    assert first == second and first.token_ids != greedy_tokens


DELAYED_FAILURE_SCRIPT = """
import os, time
if os.environ.get("RANK") == "1":
    import torch
    class Failure(Exception):
        def __str__(self):
            time.sleep(0.3)  # Lets rank 0 report LostContact first.
            return "out of memory"
    def fail(*_):
        raise Failure
    torch.nn.functional.embedding = fail
"""


def test_failing_rank_is_reported_instead_of_lost_contact(
    checkpoint_with_tokenizer, make_shards, tmp_path, monkeypatch
):
    (tmp_path / "families.py").write_text(DELAYED_FAILURE_SCRIPT)
    monkeypatch.setenv("SHARDKIT_FAMILIES", str(tmp_path / "families.py"))  # Each rank runs it.
    with pytest.raises(ShardkitError, match=r"^Rank 1: Failure: out of memory$"):
        shardkit.generate(make_shards(checkpoint_with_tokenizer, 2), "w5")


def test_unsupported_prompt_is_rejected(checkpoint_with_tokenizer, checkpoint, make_shards):
    shards = make_shards(checkpoint_with_tokenizer, 1)
    with pytest.raises(ShardkitError, match="empty"):
        shardkit.generate(shards, "")
    with pytest.raises(ShardkitError, match="256 positions"):
        shardkit.generate(shards, "w1", max_new_tokens=300)
    with pytest.raises(ShardkitError, match="no tokenizer"):
        shardkit.generate(make_shards(checkpoint("gpt2"), 1), "hello")


UNGUARDED_SCRIPT = """
import multiprocessing.forkserver, socket, sys, threading
import psutil, shardkit

def generate():
    print(shardkit.generate(sys.argv[1], "w5 w6 w7", max_new_tokens=6).token_ids)

print("started", flush=True)
socket.setdefaulttimeout(60)
multiprocessing.set_forkserver_preload([])
multiprocessing.forkserver.ensure_running()
children = psutil.Process().children(recursive=True)
thread = threading.Thread(target=generate)
thread.start()
thread.join()
assert psutil.Process().children(recursive=True) == children
assert "torch" not in sys.modules
"""


def compute_reference_tokens(source):
    input_ids = torch.tensor([[5, 6, 7]])
    return load_reference_model(source).generate(input_ids, max_new_tokens=6)[0, 3:].tolist()


def test_unguarded_script_generates_from_a_thread_without_a_daemon(
    checkpoint_with_tokenizer, make_shards, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", make_shards(checkpoint_with_tokenizer, 2)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"started\n{compute_reference_tokens(checkpoint_with_tokenizer)}\n"
    (line,) = result.stderr.splitlines()
    assert "at TP 2" in line


@pytest.mark.gpu
@pytest.mark.parametrize("server", ["private", "daemon"])
def test_forked_ranks_generate_on_a_gpu(
    server, checkpoint_with_tokenizer, make_shards, tmp_path, monkeypatch, capfd, caplog
):
    torch.zeros(1, device="cuda")  # The caller's CUDA context must not matter.
    if server == "private":
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    shards = make_shards(checkpoint_with_tokenizer, 2, "float16")
    result = shardkit.generate(shards, "w5 w6 w7", max_new_tokens=6)
    assert result.token_ids == compute_reference_tokens(checkpoint_with_tokenizer)
    assert "at TP 2 on the fused kernels" in capfd.readouterr().err
    assert "own imports" not in caplog.text and "without the daemon" not in caplog.text
