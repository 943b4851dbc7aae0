"""Searches a digit classifier's hyperparameters with Ray Tune. ASHA stops the weak trials early."""

import torch
import torch.nn.functional as F
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import raytrainer as rt


def load():
    """Return the training and validation sets, from a fixed 80/20 split."""
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return random_split(digits, [0.8, 0.2], generator=torch.Generator().manual_seed(0))


def network(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def step(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def main():
    trainer = rt.Trainer.from_cli(workers=2, epochs=16, params={"samples": 8})
    samples = trainer.params.pop("samples")  # The number of trials is no setting of a trial.

    train, valid = load()

    def build(config):
        learner = rt.Learner(
            model=lambda: network(config["width"]),
            step=step,
            optimizer=lambda model: torch.optim.AdamW(
                model.parameters(), lr=config["lr"], fused=True
            ),
        )
        return learner, DataLoader(train, 64, shuffle=True), DataLoader(valid, 512)

    best = trainer.sweep(
        build,
        {"lr": tune.loguniform(1e-3, 1e-1), "width": tune.choice([32, 64, 128])},
        samples=samples,
        scheduler=ASHAScheduler(max_t=trainer.epochs, reduction_factor=2),
    ).get_best_result()

    model = rt.load_weights(network(best.config["width"]), best.checkpoint)
    images, labels = valid[:]
    accuracy = (model(images).argmax(1) == labels).float().mean()
    print(f"Best settings: {best.config}")
    print(f"Validation accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
