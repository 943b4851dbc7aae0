"""Trains a small convolutional network on Zalando's Fashion-MNIST."""

import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import raytrainer as rt

SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FILES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "valid": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


def download():
    """Download any missing data files, and return their folder."""
    folder = Path.home() / ".cache" / "fashion-mnist"
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*FILES["train"], *FILES["valid"]):
        if not (folder / name).exists():
            torch.hub.download_url_to_file(f"{SOURCE}/{name}", folder / name)
    return folder


def read_idx(path, header):
    """Return the bytes of a gzipped IDX file that follow its header."""
    data = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8)[header:]


def load(folder, split):
    """Return the images and labels of the "train" or "valid" split."""
    images, labels = FILES[split]
    return TensorDataset(
        read_idx(folder / images, header=16).view(-1, 1, 28, 28),
        read_idx(folder / labels, header=8).long(),
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.hidden = nn.Linear(32 * 7 * 7, 128)
        self.head = nn.Linear(128, 10)
        self.to(memory_format=torch.channels_last)  # Pooling is several times quicker this way.

    def forward(self, images):
        x = (images / 255 - 0.286) / 0.353  # The training set's mean and standard deviation.
        x = F.max_pool2d(self.conv1(x), 2).relu()
        x = F.max_pool2d(self.conv2(x), 2).relu()
        return self.head(self.hidden(x.flatten(1)).relu())


def step(model, batch):
    """Return the cross-entropy, with the predictions and targets that the metric reads."""
    images, labels = batch
    logits = model(images)
    return rt.Output(F.cross_entropy(logits, labels), preds=logits, targets=labels)


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=3,
        metrics={"accuracy": MulticlassAccuracy(10, average="micro")},
        monitor="valid/accuracy",
        params={
            "data": "",  # The folder of the four .gz files; else they are downloaded.
        },
    )

    folder = Path(trainer.params["data"] or download())
    learner = rt.Learner(
        model=Net,
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        scheduler=lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, max_lr=5e-3, total_steps=total
        ),
    )
    result = trainer.fit(
        learner,
        DataLoader(load(folder, "train"), batch_size=128, shuffle=True),
        DataLoader(load(folder, "valid"), batch_size=500),
    )
    print(f"Validation accuracy: {result.metrics['valid/accuracy']:.2%}")


if __name__ == "__main__":
    main()
