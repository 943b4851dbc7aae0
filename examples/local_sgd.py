"""Implements local SGD as a custom strategy, and trains a digit classifier with it."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import raytrainer as rt


class LocalSGD(rt.Strategy):
    """Lets each worker train alone, and averages the weights every `period` steps."""

    shares_gradients = False  # `update` sees only the gradient of this worker's samples.
    replicated = False  # Between averages, each worker has different weights.

    def __init__(self, period):
        self.period = period
        self.diverged = False

    def update(self, peers):
        super().update(peers)
        self.diverged = True
        if peers.step % self.period == 0:
            self.agree(peers)

    def agree(self, peers):
        if not self.diverged:  # Averaging equal weights again could change their last bits.
            return
        with torch.no_grad():
            for parameter in peers.model.parameters():
                peers.all_reduce(parameter)
                parameter /= peers.world_size
        self.diverged = False


def load():
    """Return the training and validation sets, from a fixed 80/20 split."""
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return random_split(digits, [0.8, 0.2], generator=torch.Generator().manual_seed(0))


def model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def step(model, batch):
    """Return the cross-entropy, with the predictions and targets that the metric reads."""
    images, labels = batch
    logits = model(images)
    return rt.Output(F.cross_entropy(logits, labels), preds=logits, targets=labels)


def accuracy(output):
    return (output.preds.argmax(1) == output.targets).float().mean()


def main():
    strategy = LocalSGD(period=4)
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=20,
        strategy=strategy,
        metrics={"accuracy": accuracy},
        params={"period": strategy.period},
    )
    strategy.period = trainer.params["period"]

    train, valid = load()
    # No momentum: each worker would have its own, and a checkpoint holds only rank 0's.
    learner = rt.Learner(
        model=model, step=step, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.3)
    )
    result = trainer.fit(
        learner, DataLoader(train, batch_size=64, shuffle=True), DataLoader(valid, batch_size=512)
    )
    print(f"Validation accuracy: {result.metrics['valid/accuracy']:.2%}")


if __name__ == "__main__":
    main()
