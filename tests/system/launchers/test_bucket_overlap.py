"""When the buckets leave, beside those of the real `DistributedDataParallel`."""

import json

import pytest
import servers

SCRIPT = """
    import json, torch, torch.distributed as dist, raytrainer as rt
    from torch import nn
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.utils.data import DataLoader, TensorDataset
    from raytrainer.distributed.torch_process_group import TorchProcessGroup

    LAYERS, WIDTH, STEPS = 16, 1024, 3
    done, sent = [], []

    @torch.library.custom_op("tests::mark", mutates_args=())
    def mark(tensor: torch.Tensor) -> torch.Tensor:
        done.append(None)
        return tensor.clone()

    mark.register_fake(torch.empty_like)

    class Marked(torch.autograd.Function):
        '''Counts the layers whose backward pass has begun, also in a compiled graph.'''

        @staticmethod
        def forward(context, tensor):
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            return mark(gradient)

    class Model(nn.Module):
        def __init__(self, unused):
            super().__init__()
            # In another order than they are used in.
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
            self.unused = nn.Linear(4, 4) if unused else None

        def forward(self, inputs):
            for number in range(LAYERS):
                inputs = Marked.apply(self.layers[number * 5 % LAYERS](inputs)).tanh()
            return inputs.mean()

    def optimizer(model):
        groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
        return torch.optim.SGD([{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}])

    def step(model, batch):
        done.clear()
        sent.clear()
        return model(batch[0])

    def note(tensor):
        if tensor.numel() > 1000:
            sent.append([len(done), tensor.nbytes])

    def ours(unused, compiled):
        start = TorchGroup.start_all_reduce
        TorchGroup.start_all_reduce = lambda group, tensor: (note(tensor), start(group, tensor))[1]
        learner = rt.Learner(
            model=Model(unused), step=step, optimizer=optimizer,
            compile=compiled and {"backend": "aot_eager"},
        )
        quiet = {"loggers": [], "progress": "none", "checkpoints": None, "device": "cpu"}
        rt.Trainer(**quiet).fit(learner, DataLoader(TensorDataset(torch.ones(2 * STEPS, WIDTH)), 2))
        TorchGroup.start_all_reduce = start

    def theirs(unused, compiled):
        # Only with a static graph does it reorder its buckets although a parameter is unused.
        model = nn.parallel.DistributedDataParallel(Model(unused), static_graph=unused)
        model.register_comm_hook(
            None, lambda state, bucket: (note(bucket.buffer()), allreduce_hook(state, bucket))[1]
        )
        forward = torch.compile(model, backend="aot_eager") if compiled else model
        for _ in range(STEPS):
            step(forward, [torch.ones(1, WIDTH)]).backward()

    dist.init_process_group("gloo")
    found = {}
    for kind in ("groups", "unused", "compiled"):
        for run in (ours, theirs):
            torch.compiler.reset()
            run(kind == "unused", kind == "compiled")
            found.setdefault(kind, []).append(list(sent))
    if dist.get_rank() == 0:
        json.dump(found, open("found.json", "w"))
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def departures(tmp_path_factory):
    """For each kind, our buckets and DDP's in the last step: the layers begun, and the bytes."""
    folder = tmp_path_factory.mktemp("buckets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
        servers.torchrun(SCRIPT, cwd=folder)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("kind", ["groups", "unused", "compiled"])
def test_at_each_layer_as_many_bytes_have_left_as_under_ddp(departures, kind):
    ours, theirs = (
        [sum(size for begun, size in buckets if begun <= layer) for layer in range(1, 16)]
        for buckets in departures[kind]
    )
    assert theirs[-1] > 20 << 20
    assert all(own >= other for own, other in zip(ours, theirs, strict=True)), departures[kind]
