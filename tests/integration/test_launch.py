"""`shardkit run`, and the daemon. Commands run in real processes."""

import ast
import json
import os
import re
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import psutil
import pytest

import shardkit
from shardkit import ShardkitError
from shardkit.distributed.fork_server.client import start_supervisor
from shardkit.distributed.launcher import join_ranks, start_ranks
from shardkit.serving.daemon import endpoint
from shardkit.serving.preloading import open_fork_server
from shardkit.serving.script_scanner import (
    changes_search_path,
    find_import_settings,
    iter_assigned_variables,
)
from tests.utils.daemon import (
    COMMAND,
    is_running,
    run_cli,
    run_daemon,
    use_private_socket,
    wait_until,
)


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with run_daemon() as status:
        yield status


def write_script(directory, text):
    (directory / "script.py").write_text(text)
    return directory / "script.py"


REPORT_SCRIPT = """
import atexit, json, multiprocessing, os, pickle, sys, tempfile, threading, time
is_preloaded = "deepspeed" in sys.modules
import numpy, psutil, torch
import shardkit
import sibling

class Marker: pass

rank = int(os.environ["RANK"])
directory = tempfile.TemporaryDirectory()
multiprocessing.set_start_method("spawn")
engine = shardkit.load(sys.argv[1])
report = {
    "name": __name__,
    "argv": sys.argv,
    "is_preloaded": is_preloaded,
    "ancestors": [process.pid for process in psutil.Process().parents()],
    "tp_rank": engine.tp_rank,
    "variable": os.environ["USER_VARIABLE"],
    "stdin": sys.stdin.read() if rank == 0 else None,
    "thread_count": torch.get_num_threads(),
    "samples": [torch.rand(1).item(), numpy.random.rand()],
    "directory": directory.name,
}
pickle.dumps(Marker())
unclosed_file = open(f"report-{rank}.json", "w")
json.dump(report, unclosed_file)
atexit.register(os.write, 1, b"exit handler\\n")
threading.Thread(target=lambda: (time.sleep(0.2), os.write(2, b"thread\\n"))).start()
"""


@pytest.mark.parametrize("server", ["daemon", pytest.param("private", marks=pytest.mark.slow)])
def test_script_runs_as_under_the_interpreter(server, daemon, shards, tmp_path):
    write_script(tmp_path, REPORT_SCRIPT)
    (tmp_path / "sibling.py").touch()
    argv = ["script.py", str(shards), "--tp", "7", "--help", "é b"]
    environment = os.environ | {"USER_VARIABLE": "value"}
    if server == "private":
        environment["XDG_RUNTIME_DIR"] = str(tmp_path)
    result = run_cli(
        "run", "--tp", 2, *argv, cwd=tmp_path, env=environment, input="text", umask=0o027
    )
    assert (result.returncode, result.stdout) == (0, "exit handler\n" * 2), result.stderr
    assert result.stderr.splitlines()[1:] == ["thread", "thread"]
    paths = [tmp_path / f"report-{rank}.json" for rank in range(2)]
    reports = [json.loads(path.read_text()) for path in paths]
    thread_count = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0)) // 2)) or 1
    for rank, report in enumerate(reports):
        assert (report["name"], report["argv"], report["tp_rank"]) == ("__main__", argv, rank)
        assert (report["variable"], report["thread_count"]) == ("value", thread_count)
        assert report["is_preloaded"] and not os.path.exists(report["directory"])
        assert (daemon.pid in report["ancestors"]) == (server == "daemon")
        assert stat.S_IMODE(paths[rank].stat().st_mode) == 0o640
    assert reports[0]["stdin"] == "text"
    assert not set(reports[0]["samples"]) & set(reports[1]["samples"])


@pytest.mark.parametrize(
    ("statement", "exit_code", "message"),
    [
        ("sys.exit(7)", 7, "Rank 1 exited with code 7."),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 137, "Rank 1 was killed by SIGKILL. That usually"),
        ("os.kill(os.getpid(), 40)", 168, "Rank 1 was killed by signal 40."),
    ],
)
def test_failing_rank_stops_the_others(statement, exit_code, message, tmp_path):
    text = f"import os, sys, time\nif os.environ['RANK'] == '1': {statement}\ntime.sleep(600)"
    result = run_cli("run", "--tp", 2, write_script(tmp_path, text))
    assert result.returncode == exit_code and message in result.stderr
    assert "shardkit/" not in result.stderr  # The traceback has only the script's frames.


def test_invalid_run_arguments_are_rejected(tmp_path):
    with pytest.raises(ShardkitError, match=r"Cannot run .*missing\.py: No such file"):
        shardkit.run(tmp_path / "missing.py", tp=1)
    script = write_script(tmp_path, "def")
    with pytest.raises(ShardkitError, match=r"invalid syntax \(script\.py, line 1\)"):
        shardkit.run(script, tp=1)
    with pytest.raises(ShardkitError, match="tp is 0"):
        shardkit.run(script, tp=0)
    for arguments in ("--flag", [1], None):
        with pytest.raises(ShardkitError, match="Pass a list"):
            shardkit.run(script, arguments, tp=1)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ShardkitError, match="must be a regular file"):
        shardkit.run(tmp_path / "pipe", tp=1)


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['HF_HOME'] = '/cache'",
        "os.environ.setdefault('HF_HOME', '/cache')",
        "os.environ.update({'HF_HOME': '/cache'})",
        "os.environ.update(HF_HOME='/cache')",
        "os.environ |= {'HF_HOME': '/cache'}",
        "os.environ.pop('HF_HOME', None)",
        "del os.environ['HF_HOME']",
    ],
)
def test_variable_assignments_are_found(statement):
    text = f"{statement}; os.environ['HOME']; other['KEY'] = 1; os.environ[name] = ''"
    assert list(iter_assigned_variables(ast.parse(text))) == ["HF_HOME"]


ASSIGNING_SCRIPT = """
import os
os.environ["HF_HOME"] = "/cache"
from huggingface_hub import constants
print(constants.HF_HOME)
"""
LATE_ASSIGNMENT_SCRIPT = """
import os
os.environ.update(zip(["HF_HOME", "UNRELATED"], ["/cache", "1"]))
import torch, transformers
os.environ.update(zip(["HF_HUB_OFFLINE"], ["1"]))
import transformers.utils, deepspeed
"""


def test_script_that_sets_an_import_time_variable_is_not_forked(tmp_path, capfd, caplog):
    (tmp_path / "settings.py").write_text(ASSIGNING_SCRIPT)
    shardkit.run(write_script(tmp_path, "import settings"), tp=1)
    assert capfd.readouterr().out == "/cache\n"
    assert "the script sets HF_HOME" in caplog.text


def test_script_that_loads_a_dotenv_file_is_not_forked(tmp_path, capfd, caplog):
    text = "import sys\nprint('torch' in sys.modules)\ndef main(): from dotenv import load_dotenv"
    shardkit.run(write_script(tmp_path, text), tp=1)
    assert capfd.readouterr().out == "False\n" and "loads a .env file" in caplog.text


def test_only_imported_local_modules_are_scanned(tmp_path):
    modules = {
        "app/__init__.py": "os.environ['PACKAGE'] = ''",
        "app/jobs/main.py": "from .. import settings; from .main import cycle; import invalid",
        "app/settings.py": "os.environ['RELATIVE'] = ''; import helper",
        "helper.py": "os.environ['ABSOLUTE'] = ''",
        "invalid.py": "def",
        "unused.py": "os.environ['UNUSED'] = ''; import dotenv",
    }
    for name, text in modules.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = find_import_settings(ast.parse("import app.jobs.main, torch"), tmp_path)
    assert settings.assigned_variables == {"PACKAGE", "RELATIVE", "ABSOLUTE"}
    assert not settings.loads_dotenv


def test_computed_variable_that_precedes_an_import_is_reported(tmp_path, capfd):
    shardkit.run(write_script(tmp_path, LATE_ASSIGNMENT_SCRIPT), tp=1)
    (line,) = capfd.readouterr().err.splitlines()
    assert "changed HF_HOME before it imported torch" in line


def test_sibling_module_takes_precedence_over_a_preloaded_one(tmp_path, capfd, caplog):
    (tmp_path / "tokenizers.py").write_text("print('sibling')")
    shardkit.run(write_script(tmp_path, "import tokenizers"), tp=1)
    assert capfd.readouterr().out == "sibling\n"
    assert "its own module tokenizers" in caplog.text


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("sys.path.insert(0, 'vendor')", True),
        ("sys.path[:0] = ['vendor']", True),
        ("sys.path = ['vendor', *sys.path]", True),
        ("sys.path.append('vendor'); print(sys.path[0]); items.insert(0, 1)", False),
    ],
)
def test_search_path_changes_are_found(statement, expected):
    assert changes_search_path(ast.parse(statement)) == expected


MAIN_PROCESS_SCRIPT = """
import multiprocessing, os
__builtins__.print(multiprocessing.parent_process(), end="")
os.kill(os.getpid(), 9)
"""


def test_rank_is_a_main_process_with_unbuffered_output(tmp_path):
    result = run_cli("run", "--tp", 1, write_script(tmp_path, MAIN_PROCESS_SCRIPT))
    assert (result.returncode, result.stdout) == (137, "None")


WAITING_SCRIPT = """
import os, signal, subprocess, sys, time
if "--ignore-signals" in sys.argv:
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored\\n"))
else:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
subprocess_id = subprocess.Popen(["sleep", "600"]).pid
try:
    os.write(1, f"{os.getpid()} {subprocess_id}\\n".encode())
    time.sleep(600)
finally:
    os.write(1, b"cleanup\\n")
"""


def lacks_signal_handlers(process):
    with suppress(OSError):  # An earlier test's process may exit.
        status = Path(f"/proc/{process.pid}/status").read_text()
        caught_mask = int(re.search(r"^SigCgt:\s+(\w+)", status, re.MULTILINE)[1], 16)
        return not all(caught_mask >> (each - 1) & 1 for each in (signal.SIGTERM, signal.SIGTSTP))
    return False


def wait_for_signal_handlers(command_pid, rank_pids):
    """A command and its fork in the daemon install their handlers after the ranks have started."""
    processes = [psutil.Process(command_pid)]
    parent = psutil.Process(rank_pids[0]).parent()
    for sibling in parent.children():
        with suppress(psutil.NoSuchProcess):
            if sibling.pid not in rank_pids and sibling.cmdline() == parent.cmdline():
                processes.append(sibling)
    wait_until(lambda: not any(map(lacks_signal_handlers, processes)))


@contextmanager
def start_waiting_ranks(directory, *arguments, program=COMMAND):
    """Yield the command's process and the ids of its ranks and their subprocesses."""
    command = [*program, "run", "--tp=2", write_script(directory, WAITING_SCRIPT), *arguments]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,  # The kernel discards SIGTSTP in an orphaned group, as pytest's may be.
        # A shell's background job, which pytest may be, ignores SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()]
            wait_for_signal_handlers(process.pid, pids[::2])
            yield process, pids
            wait_until(lambda: not any(map(is_running, pids)), timeout=20)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("signal_number", "return_code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_stop_signal_reaches_the_ranks(signal_number, return_code, tmp_path):
    with start_waiting_ranks(tmp_path) as (process, _):
        process.send_signal(signal_number)
        assert process.stdout.read() == "cleanup\n" * 2
        assert process.wait() == return_code


def test_sigterm_reaches_the_handler_of_a_python_caller(tmp_path):
    script = write_script(tmp_path, f"import os, time; os.kill({os.getpid()}, 15); time.sleep(600)")
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit("from the handler"))
    try:
        with pytest.raises(SystemExit, match="from the handler"):
            shardkit.run(script, tp=1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_second_interrupt_kills_the_ranks(tmp_path):
    with start_waiting_ranks(tmp_path, "--ignore-signals") as (process, _):
        process.send_signal(signal.SIGINT)
        assert [process.stdout.readline() for _ in range(2)] == ["ignored\n"] * 2
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == 130


@pytest.mark.parametrize("is_forwarded", [True, False])
def test_suspending_a_command_suspends_its_ranks(is_forwarded, tmp_path):
    # With an interpreter option, the command runs in its own process.
    program = COMMAND if is_forwarded else [sys.executable, "-u", *COMMAND[1:]]
    with start_waiting_ranks(tmp_path, program=program) as (process, pids):
        forks = psutil.Process(pids[0]).parent().children(recursive=True)
        assert len(forks) == (5 if is_forwarded else 4)
        processes = [psutil.Process(process.pid), *forks]
        for _ in range(2):
            process.send_signal(signal.SIGTSTP)
            wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in processes))
        process.kill()


def test_client_runs_another_job_after_a_stopped_one(monkeypatch):
    stop_event = threading.Event()
    stop_event.set()
    monkeypatch.setenv("RANK", "5")
    with open_fork_server() as client:
        start_ranks(client, time.sleep, [600], 2)
        with pytest.raises(ShardkitError, match="killed by SIGTERM"):
            join_ranks(client, stop_event=stop_event)
        client.send_signal(signal.SIGKILL)
        for world_size, expected in [(2, ["0", "1"]), (None, ["5"])]:
            start_ranks(client, os.getenv, ["RANK"], world_size)
            assert join_ranks(client) == expected


def test_killed_command_leaves_no_rank_in_the_daemon(tmp_path):
    with start_waiting_ranks(tmp_path) as (process, _):
        assert shardkit.daemon("status").job_count == 2  # The command, and its ranks.
        process.kill()
    wait_until(lambda: shardkit.daemon("status").job_count == 0)


@pytest.mark.parametrize("target", ["command", pytest.param("supervisor", marks=pytest.mark.slow)])
def test_sigkill_leaves_no_process_of_a_private_server(target, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with start_waiting_ranks(tmp_path) as (process, pids):
        command = psutil.Process(process.pid)
        pids += [child.pid for child in command.children(recursive=True)]
        (command if target == "command" else command.children()[0]).kill()


def test_supervisor_exits_quietly_if_its_parent_is_interrupted_at_once(tmp_path):
    with (
        open(tmp_path / "log", "w") as log,
        mock.patch.object(Connection, "send", lambda connection, _: connection.close()),
    ):
        supervisor, _ = start_supervisor("builtins:print", [], output=log.fileno())
    assert supervisor.wait(120) == 1
    assert (tmp_path / "log").read_text() == ""


def test_forwarded_commands_print_the_same_as_local_ones(checkpoint_with_tokenizer, tmp_path):
    converted = run_cli("convert", checkpoint_with_tokenizer, "out", "--tp", 2, cwd=tmp_path)
    assert converted.returncode == 0 and "daemon" not in converted.stderr
    assert converted.stdout == run_cli("inspect", tmp_path / "out").stdout
    estimated = run_cli("estimate", "out", "--json", cwd=tmp_path)
    assert json.loads(estimated.stdout)["dtype"] == "float32" and estimated.stderr == ""
    generated = run_cli("generate", "out", "--prompt=w5", "--json", cwd=tmp_path)
    expected_tokens = shardkit.generate(tmp_path / "out", "w5").token_ids
    assert json.loads(generated.stdout)["token_ids"] == expected_tokens
    assert len(generated.stderr.splitlines()) == 1

    local_environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    for arguments in (["convert", "--help"], ["convert"], ["generate", tmp_path, "--prompt=a"]):
        forwarded = run_cli(*arguments)
        local = run_cli(*arguments, env=local_environment)
        assert vars(forwarded) == vars(local)
    assert run_cli("convert", "--help", preexec_fn=lambda: os.close(1)).returncode == 0


def test_changed_import_time_variable_starts_afresh_with_one_line(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path / "secret")}
    result = run_cli("generate", tmp_path, "--prompt=a", env=environment)
    notice, error = result.stderr.splitlines()
    assert "Starting without the daemon: HF_HOME" in notice and "secret" not in notice
    assert "has no config.json" in error


@pytest.mark.parametrize(
    ("name", "is_read_at_import"),
    [
        ("HF_HUB_OFFLINE", True),
        ("TRANSFORMERS_VERBOSITY", True),
        ("CUDA_VISIBLE_DEVICES", True),
        ("OMP_NUM_THREADS", True),
        ("TQDM_DISABLE", True),
        ("COLUMNS", False),
        ("OLDPWD", False),
        ("HF_TOKEN", False),
    ],
)
def test_only_import_time_variables_are_compared(name, is_read_at_import, monkeypatch):
    monkeypatch.setenv(name, "changed")
    mismatch = shardkit.daemon("status").mismatch
    assert mismatch.startswith(name) if is_read_at_import else mismatch is None


def test_other_interpreter_or_resource_limits_are_detected(monkeypatch):
    result = run_cli("daemon", "status", preexec_fn=lambda: os.nice(1))
    assert result.returncode == 0 and "the nice value differs" in result.stdout
    monkeypatch.setattr(sys, "prefix", "/other/venv")
    assert "Python interpreter differs" in shardkit.daemon("status").mismatch


def test_socket_admits_only_its_owner():
    path = Path(endpoint.get_socket_path())
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    other_user = mock.patch.object(endpoint, "_get_peer_uid", return_value=os.geteuid() + 1)
    with other_user, pytest.raises(ShardkitError, match="is served by user"):
        shardkit.daemon("status")
    with use_private_socket():
        directory = endpoint.create_socket_directory()
        with (
            endpoint.create_listener(endpoint.get_socket_path()) as listener,
            endpoint.connect_to_socket() as connection,
            other_user,
        ):
            assert endpoint.accept_connection(listener) is None
            with pytest.raises(EOFError):
                connection.recv()
        assert shardkit.daemon("status") is None  # The socket file is stale.
        os.chmod(directory, 0o755)
        with pytest.raises(ShardkitError, match="drwxr-xr-x, expected"):
            shardkit.daemon("start")


def test_start_keeps_a_usable_daemon(daemon):
    assert f"process {daemon.pid}," in run_cli("daemon", "start").stdout
    with use_private_socket():
        assert run_cli("daemon", "status").returncode == 1
    with pytest.raises(ShardkitError, match="idle_timeout is 0"):
        shardkit.daemon("start", idle_timeout=0)


@pytest.fixture
def minimal_preload(tmp_path, monkeypatch):
    """Make a new daemon import torch and one module, whose file is returned."""
    (tmp_path / "preloaded.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("shardkit.serving.daemon.control.DAEMON_MODULES", ["preloaded"])
    return tmp_path / "preloaded.py"


def test_changed_packages_are_detected_and_an_idle_daemon_exits(minimal_preload, tmp_path):
    with run_daemon(idle_timeout=3) as status:
        with open_fork_server():  # A status request does not reset the idle timeout; a job does.
            pids = [status.pid, *(child.pid for child in psutil.Process(status.pid).children())]
            (tmp_path / "output.txt").touch()
            assert shardkit.daemon("status").mismatch is None
            minimal_preload.write_text("edited = True")
            assert shardkit.daemon("status").mismatch.startswith(f"{minimal_preload} changed")
            (tmp_path / "new-1.0.dist-info").mkdir()
            assert shardkit.daemon("status").mismatch.startswith("new-1.0.dist-info was installed")
        wait_until(lambda: not any(map(is_running, pids)))
        assert not os.path.exists(endpoint.get_socket_path())


@pytest.mark.slow
def test_replaced_daemon_finishes_its_jobs(minimal_preload, tmp_path):
    with run_daemon() as old_status, start_waiting_ranks(tmp_path) as (process, pids):
        new_status = shardkit.daemon("start", idle_timeout=600)
        assert new_status.pid != old_status.pid and all(map(is_running, [old_status.pid, *pids]))
        process.terminate()
        wait_until(lambda: not is_running(old_status.pid))
        assert shardkit.daemon("stop") == new_status and not is_running(new_status.pid)


THREAD_MODULE = """
import threading, time
threading.Thread(target=time.sleep, args=[600], name="exporter", daemon=True).start()
"""


def test_daemon_refuses_to_fork_with_a_running_thread(minimal_preload):
    minimal_preload.write_text(THREAD_MODULE)
    with use_private_socket(), pytest.raises(ShardkitError, match="started the thread 'exporter'"):
        shardkit.daemon("start")


@pytest.mark.gpu
def test_daemon_refuses_to_fork_after_cuda_is_initialized(minimal_preload):
    minimal_preload.write_text("import torch; torch._C._cuda_getDeviceCount()")
    with use_private_socket(), pytest.raises(ShardkitError, match="initialized CUDA"):
        shardkit.daemon("start")
