"""Free host memory inside a container."""

import pytest

from shardkit.utils.memory import get_host_memory

CGROUPS = {
    "0::/pod/app": {
        "pod/memory.max": "5000",
        "pod/memory.current": "4000",
        "pod/memory.stat": "anon 3700\nactive_file 100\ninactive_file 200",
        "pod/app/memory.max": "max",
        "pod/app/memory.current": "10",
        "pod/app/memory.stat": "anon 10",
    },
    "5:cpu:/x\n4:memory:/hidden/by/the/container": {
        "memory/memory.limit_in_bytes": "5000",
        "memory/memory.usage_in_bytes": "4000",
        "memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["v2", "v1"])
def test_host_memory_respects_cgroup_limit(membership, tmp_path):
    files = {f"sys/fs/cgroup/{name}": content for name, content in CGROUPS[membership].items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    memory = get_host_memory(tmp_path)
    assert (memory.label, memory.free_bytes) == ("this container", 1300)
