"""Fine-tunes a pretrained ResNet-18 on Fashion-MNIST, against a plain loop.

`make install SUITE=libraries` downloads the weights.
"""

import runpy
from pathlib import Path

import helpers
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

WEIGHTS = helpers.ROOT / ".venv/resnet18/model.safetensors"
FASHION = Path("/usr/share/datasets/fashion-mnist")
STEPS = 8


class Residual(nn.Module):
    def __init__(self, channels, out_channels):
        super().__init__()
        stride = out_channels // channels
        self.conv1 = nn.Conv2d(channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv2d(channels, out_channels, 1, stride, bias=False)
            self.downsample.extend([shortcut, nn.BatchNorm2d(out_channels)])

    def forward(self, inputs):
        hidden = self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu_()))
        return hidden.add_(self.downsample(inputs)).relu_()


class ResNet18(nn.Module):
    """Has the keys of timm's ResNet-18, which cannot be imported without torchvision."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, (channels, out_channels) in enumerate(
            [(64, 64), (64, 128), (128, 256), (256, 512)], 1
        ):
            stage = nn.Sequential(
                Residual(channels, out_channels), Residual(out_channels, out_channels)
            )
            self.add_module(f"layer{number}", stage)
        self.fc = nn.Linear(512, 1000)

    def forward(self, images):
        hidden = F.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(hidden)))).mean((2, 3)))


def pretrained():
    """Load the model in float64, since fine-tuning on small batches amplifies rounding errors."""
    model = ResNet18()
    model.load_state_dict(load_file(WEIGHTS))
    model.fc = nn.Linear(512, 10)
    return model.double()


def step(model, batch):
    images, labels = batch
    class_weights = torch.linspace(0.5, 3, 10, dtype=torch.float64)
    logits = model((images.double() / 255 - 0.286).div(0.353).expand(-1, 3, -1, -1))
    return F.cross_entropy(logits, labels, class_weights)


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_pretrained_resnet_on_four_workers_matches_a_plain_loop(pool, tmp_path):
    def recording_step(model, batch):
        loss = step(model, batch)
        losses.append(loss.item())
        return loss

    fashion = runpy.run_path(str(helpers.ROOT / "examples/fashion_mnist.py"))["load"](
        FASHION, "valid"
    )
    data = DataLoader(TensorDataset(*(tensor.clone() for tensor in fashion[: 16 * STEPS])), 16)
    losses, parts = [], {"model": pretrained, "optimizer": optimizer}
    expected = helpers.plain_loop(data, step=recording_step, **parts)
    quiet = {"device": "cpu", "threads": 1, "loggers": [], "progress": "none"}
    trainer = rt.Trainer(storage_path=tmp_path, workers=4, checkpoints=None, **quiet)
    result = trainer.fit(rt.Learner(step=step, **parts), data)
    assert rt.open_run(result.path).steps()["loss"].to_pylist() == pytest.approx(losses, rel=1e-6)
    helpers.assert_close(result.model, expected)
