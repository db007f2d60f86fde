"""A `--worker-cls` for `vllm serve` that loads its model, reports on it and then waits.

It runs in vLLM's own environment, whose build has no CPU kernels for a forward pass.
"""

import json
import os
import signal
import sys
from copy import copy
from pathlib import Path
from unittest import mock

import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.utils.vllm_rank import compare_tensors, list_tensors

torch.ops._C.init_cpu_memory_env = lambda memory_nodes: None


class ReportingWorker(CPUWorker):
    def load_model(self, **options):
        directory = Path(os.environ["REPORT_DIRECTORY"])
        with mock.patch.object(base_loader, "process_weights_after_loading"):
            super().load_model(**options)
            self.vllm_config.compilation_config.static_forward_context.clear()
            with set_current_vllm_config(self.vllm_config):
                expected = get_model(
                    vllm_config=self.vllm_config,
                    model_config=replace_model(self.model_config, directory / "source"),
                    load_config=LoadConfig(),
                )
        report = compare_tensors(list_tensors(expected), list_tensors(self.get_model()))
        report["served_model_name"] = self.model_config.served_model_name
        report["imported_deepspeed"] = "deepspeed" in sys.modules
        (directory / f"rank-{self.rank}.tmp").write_text(json.dumps(report))
        (directory / f"rank-{self.rank}.tmp").rename(directory / f"rank-{self.rank}.json")
        signal.pause()


def replace_model(model_config, directory):
    result = copy(model_config)
    result.model = str(directory)
    return result
