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
    can be broadcast over the world. The ranks' failure flags (`StepStatus`) are all-reduced with
    the gradients, so another axis would have to carry those flags beyond the data group.

    Attributes:
        world: All workers. It serves decisions to stop or save, errors, hooks and checkpoints.
        data: The workers that split each batch between them. It serves loss weights, metrics,
            the gradient all-reduce and BatchNorm.
        shard: The data ranks that together hold one copy of an FSDP model.
        replicate: The data ranks that hold the same shard as this one.
    """

    def __init__(self, world: ProcessGroup | None = None) -> None:
        """Set up plain data parallelism over `world`, which defaults to a group of one rank."""
        self.world = ProcessGroup() if world is None else world
        self.data = self.world
        self.shard, self.replicate = ProcessGroup(), self.data

    def connect_fsdp_groups(self, replicas: int) -> None:
        """Create the `shard` and `replicate` groups, for `replicas` copies of a sharded model.

        They divide up the data-parallel ranks. This is a collective.
        """
        self.shard, self.replicate = self.data.split_into_grid(replicas)
