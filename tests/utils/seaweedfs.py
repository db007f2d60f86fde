"""Runs a command beside a SeaweedFS S3 server, in a network namespace that has only loopback.

    python -m tests.utils.seaweedfs pytest tests/buckets

The command's environment has dummy keys and the server's endpoint, and no other cloud setting.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

from tests.utils.loopback import list_active_interfaces, run_isolated

BUCKET = "models"
# SeaweedFS also listens on sockets in /tmp that are named by port, which no namespace separates.
# Each server therefore takes its own four ports, and for gRPC those plus 10,000.
PORT = int(os.environ.get("SEAWEEDFS_PORT", 2000 + 4 * (os.getpid() % 2400)))
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
READ_ONLY_ACCESS_KEY = "dummy-read-only-key"
# No server listens on this port.
_METADATA_ENDPOINT = "http://127.0.0.1:1"
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "BOTO_")
_START_TIMEOUT_SECONDS = 120


def is_server_available():
    """Return whether this process is in the namespace of `run_with_server`."""
    return list_active_interfaces() == ["lo"] and os.environ.get("AWS_ACCESS_KEY_ID") == ACCESS_KEY


@cache
def _get_client():
    """An independent client, which bypasses any proxy."""
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1})
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{PORT}", config=config)


def _parse_url(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def write_object(url, content):
    _get_client().put_object(**_parse_url(url), Body=content)


def delete_object(url):
    _get_client().delete_object(**_parse_url(url))


def upload_directory(directory, url):
    for path in filter(Path.is_file, directory.rglob("*")):
        _get_client().upload_file(path, **_parse_url(f"{url}/{path.relative_to(directory)}"))
    return url


def read_prefix(url):
    """Return the content of each object under `url`, as `read_directory` does."""
    client = _get_client()
    prefix = _parse_url(url)["Key"] + "/"
    items = client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
    return {
        key.removeprefix(prefix): client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
        for key in (item["Key"] for item in items)
    }


def run_with_server(command, *, timeout=400):
    """Return the exit status of `command`."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: micromamba install -c conda-forge seaweedfs")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_CLOUD_PREFIXES) and not name.lower().endswith("_proxy")
    }
    environment |= {
        "SEAWEEDFS_PORT": str(PORT),
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_METADATA_ENDPOINT": _METADATA_ENDPOINT,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": _METADATA_ENDPOINT,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # As `__main__`, this module's functions cannot be unpickled in another process.
    from tests.utils.seaweedfs import _run_command

    return run_isolated(environment, _run_command, command, timeout, timeout=None)


def _run_command(command, timeout):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Stop the server and delete its data.
    with _start_server():
        return subprocess.run(command, timeout=timeout).returncode


@contextmanager
def _start_server():
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as directory:
        identities = [
            {
                "name": key,
                "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}],
                "actions": actions,
            }
            for key, actions in [
                (ACCESS_KEY, ["Admin", "Read", "List", "Write"]),
                (READ_ONLY_ACCESS_KEY, ["Read", "List"]),
            ]
        ]
        Path(directory, "keys.json").write_text(json.dumps({"identities": identities}))
        options = (
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none "
            "-master.volumeSizeLimitMB=1024 -volume.max=40 -volume.preStopSeconds=0 -filer -s3 "
            f"-s3.port={PORT} -master.port={PORT + 1} -volume.port={PORT + 2} "
            f"-filer.port={PORT + 3} -s3.port.iceberg=0 -s3.config=keys.json"
        )
        log_path = Path(directory, "log")
        with log_path.open("w") as log:
            server = subprocess.Popen(
                ["weed", "server", *options.split()], cwd=directory, stdout=log, stderr=log
            )
        try:
            _create_bucket(server, log_path)
            yield
        finally:
            server.kill()
            server.wait()
            for port in (*range(PORT, PORT + 4), *range(PORT + 10_000, PORT + 10_004)):
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def _create_bucket(server, log_path):
    """Wait until the server accepts a copy. After its first write, it stalls for seconds."""
    from botocore.exceptions import BotoCoreError, ClientError

    client = _get_client()
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
            return client.copy_object(Bucket=BUCKET, Key="copy/ready", CopySource=f"{BUCKET}/ready")
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log_path.read_text()[-3000:]}")


if __name__ == "__main__":
    sys.exit(run_with_server(sys.argv[1:], timeout=None))
