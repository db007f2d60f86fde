"""The contenders that load one rank from a bucket."""

import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks import loaders
from benchmarks.loaders import LoadFunction, LoadSettings
from benchmarks.trial import Trial

_REQUEST_BYTES = 8 << 20
_THREAD_COUNT = 32


def prepare_shardkit(settings: LoadSettings, tp: int, *, url: str, endpoint: str) -> LoadFunction:
    import shardkit
    from shardkit.storage.bucket.storage import import_client

    os.environ["AWS_ENDPOINT_URL"] = endpoint
    import_client()
    loaders.prepare_shardkit(settings, tp)
    return lambda: shardkit.load(url)


def prepare_download(settings: LoadSettings, tp: int, *, url: str) -> LoadFunction:
    """Download with shardkit's client library, request size and thread count, and do not sync."""
    import obstore
    from obstore.store import from_url

    directory = settings.directory
    load_model = loaders.prepare_transformers(settings, tp)

    def download_and_load():
        directory.mkdir()
        store = from_url(url, client_options={"allow_http": True})

        def download_range(name: str, start: int) -> None:
            data = obstore.get_range(store, name, start=start, length=_REQUEST_BYTES)
            descriptor = os.open(directory / name, os.O_WRONLY | os.O_CREAT)
            os.pwrite(descriptor, data, start)
            os.close(descriptor)

        ranges = [
            (item["path"], start)
            for item in obstore.list(store).collect()
            for start in range(0, item["size"], _REQUEST_BYTES)
        ]
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(download_range, *zip(*ranges, strict=True)))
        return load_model()

    return download_and_load


def time_runai_streamer(url: str, tp: int) -> Trial:
    """Stream every tensor and keep the slices of rank 0, as vLLM does. No model is built."""
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer, list_safetensors

    yield None
    weights = {}
    with SafetensorsStreamer() as streamer:
        streamer.stream_files(list_safetensors(f"{url}/"))
        for name, tensor in streamer.get_tensors():
            axis = 1 if re.search(r"\.(o|down)_proj\.", name) else 0
            weights[name] = (tensor.chunk(tp, axis)[0] if tensor.ndim == 2 else tensor).clone()
    yield "load"
    layer_sums: dict[int, float] = defaultdict(float)
    for name, tensor in weights.items():
        if match := re.search(r"layers\.(\d+)\.", name):
            layer_sums[int(match[1])] += tensor.double().sum().item()
    return [layer_sums[index] for index in range(len(layer_sums))]
