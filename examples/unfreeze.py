"""Uses a custom loop to train the last layer first, and then unfreeze the others one by one."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import raytrainer as rt

EPOCHS_PER_STAGE = 2


def unfreeze_in_stages(training):
    """Run the training loop, and unfreeze one more layer in each stage."""
    layers = [module for module in training.model if isinstance(module, nn.Linear)]
    while not training.should_stop():
        # A resume re-enters this loop, so the stage must come from `training.epoch`.
        stage = (training.epoch - 1) // EPOCHS_PER_STAGE
        for depth, layer in enumerate(reversed(layers)):
            layer.requires_grad_(depth <= stage)
        training.train()
        training.validate()
        training.save()


def load():
    """Return the training and validation sets, from a fixed 80/20 split."""
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return random_split(digits, [0.8, 0.2], generator=torch.Generator().manual_seed(0))


def model():
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def step(model, batch):
    """Return the cross-entropy, with the predictions and targets that the metric reads."""
    images, labels = batch
    logits = model(images)
    return rt.Output(F.cross_entropy(logits, labels), preds=logits, targets=labels)


def accuracy(output):
    return (output.preds.argmax(1) == output.targets).float().mean()


def main():
    trainer = rt.Trainer.from_cli(
        workers=2, epochs=12, loop=unfreeze_in_stages, metrics={"accuracy": accuracy}
    )

    train, valid = load()
    # The optimizer holds every layer from the start, and skips the frozen ones.
    learner = rt.Learner(
        model=model,
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True),
    )
    result = trainer.fit(
        learner, DataLoader(train, batch_size=64, shuffle=True), DataLoader(valid, batch_size=512)
    )
    print(f"Validation accuracy: {result.metrics['valid/accuracy']:.2%}")


if __name__ == "__main__":
    main()
