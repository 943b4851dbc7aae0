"""Names a worker's process groups by what they are used for.

They last for one generation, the set of workers between two changes of membership.
"""

from __future__ import annotations

from raytrainer.distributed.process_group import ProcessGroup


class Mesh:
    """Holds the process groups that this worker belongs to: world, data, shard and replicate.

    Ask for the group that you mean: `mesh.data.rank` to pick samples, `mesh.world.rank` to tell
    workers apart. Data parallelism is the only axis, so both groups have the same members.

    Rank 0 of the world is rank 0 of every other group, so a result that is reduced to data rank 0
    can be broadcast over the world. A step's status travels with its gradients, so another axis
    would have to carry that status beyond the data group.

    Attributes:
        world: All workers. It serves control decisions, errors, hooks and checkpoints.
        data: The workers that split each batch between them. It serves loss weights, metrics,
            the gradient all-reduce and BatchNorm.
        shard: The data ranks that together hold one copy of an FSDP model.
        replicate: The data ranks that hold the same shard as this one.
    """

    def __init__(self, world: ProcessGroup | None = None) -> None:
        """Lay the groups out over `world`. Without it, this worker is on its own."""
        self.world = ProcessGroup() if world is None else world
        self.data = self.world
        self.shard, self.replicate = ProcessGroup(), self.data

    def connect_fsdp_groups(self, replicas: int) -> None:
        """Split the data group into `replicas` shard groups. This is a collective."""
        self.shard, self.replicate = self.data.split_into_grid(replicas)
