import os

import pytest

from halfstep._ranks.threads import usable_cores

V1, V2 = "3:cpu,cpuacct:/job/step\n2:cpuset:/", "0::/job/step"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {}, 16),
        (V2, {"job/step/cpu.max": "max 100000"}, 16),
        (V2, {"job/step/cpu.max": "450000 100000"}, 4),
        (V2, {"job/step/cpu.max": "800000 100000", "job/cpu.max": "200000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "6400000 100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, 6),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_usable_cores_are_the_affinity_capped_by_the_quota(
    tmp_path, monkeypatch, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
