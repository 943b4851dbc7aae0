"""Names a worker's process groups by what they are used for.

They last for one generation, the set of workers between two changes of membership.
"""

from __future__ import annotations

import math

from raytrainer.distributed.peer_sync import PeerSync
from raytrainer.distributed.process_group import ProcessGroup


class Mesh:
    """Holds the process groups that this worker belongs to, on the data, context and tensor axes.

    Ask for the group that you mean: `mesh.data.rank` to pick samples, `mesh.world.rank` to tell
    workers apart. The tensor axis varies fastest over the world's ranks, and the data axis slowest.

    Rank 0 of the world is rank 0 of every other group, so a result that is reduced to data rank 0
    can be broadcast over the world.

    Attributes:
        world: All workers. It serves decisions to stop or save, errors, hooks and checkpoints.
        data: The workers that split each batch between them. It serves loss weights, metrics and
            BatchNorm.
        context: The workers that split each sequence between them.
        tensor: The workers that split each layer between them.
        peers: This worker's context and tensor peers, which all run the same microbatches.
        peer_sync: Keeps those peers in step with each other.
        gradient: The workers that hold the same slices of the layers, and so sum their gradients.
        shard: The members of `gradient` that together hold one copy of an FSDP model.
        replicate: The members of `gradient` that hold the same shard as this one.
    """

    def __init__(self, world: ProcessGroup | None = None) -> None:
        """Set up plain data parallelism over `world`, which defaults to a group of one rank."""
        self.world = ProcessGroup() if world is None else world
        self.data = self.gradient = self.replicate = self.world
        self.context = self.tensor = self.peers = self.shard = ProcessGroup()
        self.peer_sync = PeerSync(self.peers)

    def connect_peer_groups(self, context_size: int, tensor_size: int) -> None:
        """Create the groups of context and tensor parallelism. This is a collective.

        An axis shrinks to a size that divides the world, as when survivors only save a checkpoint.
        """
        world, tensor_size = self.world, math.gcd(tensor_size, self.world.size)
        context_size = math.gcd(context_size, world.size // tensor_size)
        peer_count = context_size * tensor_size
        if peer_count == 1:
            return
        data_rank, peer_rank = divmod(world.rank, peer_count)
        context_rank, tensor_rank = divmod(peer_rank, tensor_size)
        gradient_rank, connect = world.rank // tensor_size, world.connect_subgroup
        self.tensor = connect(f"tensor {gradient_rank}", tensor_rank, tensor_size)
        self.context = connect(f"context {data_rank} {tensor_rank}", context_rank, context_size)
        self.data = connect(f"data {peer_rank}", data_rank, world.size // peer_count)
        if context_size == 1:
            self.peers, self.gradient = self.tensor, self.data
        elif tensor_size == 1:
            self.peers = self.context
        else:
            self.peers = connect(f"peers {data_rank}", peer_rank, peer_count)
            self.gradient = connect(
                f"gradient {tensor_rank}", gradient_rank, world.size // tensor_size
            )
        self.replicate, self.peer_sync = self.gradient, PeerSync(self.peers)

    def connect_fsdp_groups(self, replicas: int) -> None:
        """Create the `shard` and `replicate` groups, for `replicas` copies of a sharded model.

        They divide up the `gradient` group. This is a collective.
        """
        self.shard, self.replicate = self.gradient.split_into_grid(replicas)

    def confirm_peer_collectives(self) -> None:
        """Return only if no abort has cut short a collective of the context or tensor peers."""
        self.context.confirm_collectives()
        self.tensor.confirm_collectives()
