"""Checks how early in the backward pass each all-reduce starts, against torch's own DDP."""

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
    begun_layers, sent = [], []

    @torch.library.custom_op("tests::mark", mutates_args=())
    def mark(tensor: torch.Tensor) -> torch.Tensor:
        begun_layers.append(None)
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
            # They are registered in another order than they are used in.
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
        begun_layers.clear()
        sent.clear()
        return model(batch[0])

    def record(tensor):
        if tensor.numel() > 1000:
            sent.append([len(begun_layers), tensor.nbytes])

    def ours(unused, compiled):
        start = TorchProcessGroup.start_all_reduce
        TorchProcessGroup.start_all_reduce = lambda group, t: (record(t), start(group, t))[1]
        learner = rt.Learner(
            model=Model(unused), step=step, optimizer=optimizer,
            compile=compiled and {"backend": "aot_eager"},
        )
        quiet = {"loggers": [], "progress": "none", "checkpoints": None, "device": "cpu"}
        rt.Trainer(**quiet).fit(learner, DataLoader(TensorDataset(torch.ones(2 * STEPS, WIDTH)), 2))
        TorchProcessGroup.start_all_reduce = start

    def theirs(unused, compiled):
        # Only with a static graph does it reorder its buckets although a parameter is unused.
        model = nn.parallel.DistributedDataParallel(Model(unused), static_graph=unused)
        model.register_comm_hook(
            None, lambda state, bucket: (record(bucket.buffer()), allreduce_hook(state, bucket))[1]
        )
        forward = torch.compile(model, backend="aot_eager") if compiled else model
        for _ in range(STEPS):
            step(forward, [torch.ones(1, WIDTH)]).backward()

    dist.init_process_group("gloo")
    result = {}
    for case in ("groups", "unused", "compiled"):
        for run in (ours, theirs):
            torch.compiler.reset()
            run(case == "unused", case == "compiled")
            result.setdefault(case, []).append(list(sent))
    if dist.get_rank() == 0:
        json.dump(result, open("result.json", "w"))
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def buckets_by_case(tmp_path_factory):
    """For each case, our buckets and DDP's in the last step, as (layers begun, bytes)."""
    folder = tmp_path_factory.mktemp("buckets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
        patch.setenv("FORK_SCRIPTS", "1")
        servers.torchrun(SCRIPT, cwd=folder)
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize("case", ["groups", "unused", "compiled"])
def test_at_each_layer_as_many_bytes_are_in_flight_as_under_ddp(buckets_by_case, case):
    ours, theirs = (
        [sum(size for begun, size in buckets if begun <= layer) for layer in range(1, 16)]
        for buckets in buckets_by_case[case]
    )
    assert theirs[-1] > 20 << 20
    assert all(our >= their for our, their in zip(ours, theirs, strict=True)), buckets_by_case[case]
