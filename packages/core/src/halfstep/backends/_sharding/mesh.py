"""A layout of ranks as torch's device meshes."""

import dataclasses
import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from halfstep._protocols import Collectives
from halfstep._ranks.layout import Layout
from halfstep._ranks.meetings import group_timeout


@dataclasses.dataclass
class Ranks:
    collectives: Collectives
    device: torch.device
    layout: Layout
    timeout: float | None

    @property
    def data_mesh(self) -> DeviceMesh:
        """The ranks among which FSDP shards a weight, and averages its gradient."""
        return self._mesh[("replicate", "shard") if self.layout.replicate > 1 else "shard"]

    @property
    def tensor_mesh(self) -> DeviceMesh:
        return self._mesh["tensor"]

    def require_one_of_each_stream(self, mesh: DeviceMesh) -> None:
        """For a mesh of the user's, on which loaders and weights would otherwise count wrong."""
        layout, found = self.layout, sorted(mesh.mesh.flatten().tolist())
        first = self.collectives.rank % layout.tensor
        if found != (wanted := list(range(first, layout.world_size, layout.tensor))):
            raise ValueError(
                f"fully_shard was given a mesh of the ranks {found}, but the ranks that read "
                f"different data are {wanted}. With tensor parallelism, make it the mesh's last "
                "dimension, and pass its size as Runtime(shard={'tensor': n})."
            )

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        sizes = dataclasses.asdict(self.layout)
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "shard")
        shape = tuple(sizes[name] for name in names)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        set_timeout = getattr(dist.distributed_c10d, "_set_pg_timeout", lambda *_: None)
        for group in mesh.get_all_groups():
            if group is not dist.group.WORLD:
                set_timeout(group_timeout(self.device, self.timeout), group)
        return mesh
