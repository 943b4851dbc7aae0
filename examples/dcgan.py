"""Trains a DCGAN on Zalando's Fashion-MNIST, and logs a grid of its samples as it learns.

Each network has its own optimizer, and they are updated as two phases of one step. The samples
come from the exponential moving average of the generator's weights.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from fashion_mnist import download, load
from torch import nn
from torch.utils.data import DataLoader

import raytrainer as rt

NOISE_SIZE = 64


def networks():
    """Build the generator and the critic as one module."""
    generator = nn.Sequential(
        nn.ConvTranspose2d(NOISE_SIZE, 64, 7),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )
    critic = nn.Sequential(
        nn.Conv2d(1, 32, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.BatchNorm2d(64),
        nn.LeakyReLU(0.2),
        nn.Conv2d(64, 1, 7),
    )
    return nn.ModuleDict({"generator": generator, "critic": critic})


def fakes(model, images):
    """Generate as many images as there are real ones."""
    return model.generator(torch.randn(len(images), NOISE_SIZE, 1, 1, device=images.device))


def critic_step(model, batch):
    """Return the critic's loss on real and generated images."""
    real, fake = model.critic(batch[0] / 255), model.critic(fakes(model, batch[0]).detach())
    rt.context().log("fooled", (fake > 0).float().mean())
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def generator_step(model, batch):
    """Return the generator's non-saturating loss."""
    return F.softplus(-model.critic(fakes(model, batch[0]))).mean()


def adam(part):
    """Return a function that builds Adam for one of the two networks."""
    return lambda model: torch.optim.Adam(
        model[part].parameters(), lr=5e-4, betas=(0.5, 0.999), fused=True
    )


class LogSamples(rt.Callback):
    """Logs images that the averaged generator makes from fixed noise."""

    def __init__(self, every):
        self.every = every

    def on_step_end(self, context):
        if context.step % self.every == 0 and context.rank == 0:
            noise = torch.randn(64, NOISE_SIZE, 1, 1, generator=torch.Generator().manual_seed(0))
            with context.averaged(), torch.no_grad():
                images = context.model.generator(noise.to(context.device))
            context.log("samples", rt.Image(images))
            context.log("pixels", rt.Histogram(images))


def main():
    samples = LogSamples(every=100)
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=2,
        callbacks=[samples],
        params={
            "data": "",  # The folder of the four .gz files; else they are downloaded.
            "samples_every": samples.every,  # In steps.
        },
    )
    samples.every = trainer.params["samples_every"]

    learner = rt.Learner(
        model=networks,
        phases=[
            rt.Phase("critic", critic_step, adam("critic")),
            rt.Phase("generator", generator_step, adam("generator")),
        ],
        ema=rt.EMA(0.99),
    )
    images = load(Path(trainer.params["data"] or download()), "train")
    result = trainer.fit(learner, DataLoader(images, batch_size=128, shuffle=True))
    print(f"The critic is fooled by {result.metrics['train/fooled']:.1%} of the fakes")


if __name__ == "__main__":
    main()
