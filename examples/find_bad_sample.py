"""Corrupts one handwritten digit, and finds it by replaying the step whose loss spiked."""

import re

import digits
import torch
from torch.utils.data import DataLoader

import raytrainer as rt


def main():
    trainer = rt.Trainer.from_cli(workers=2, epochs=3, params={"spoil": 1000})

    train, _ = digits.load()
    image, _ = train[trainer.params["spoil"]]
    image.sub_(0.5).mul_(-255)  # As if a scanner had inverted it, and it was never scaled.

    loader = DataLoader(train, batch_size=32, shuffle=True)
    learner = rt.Learner(
        model=digits.model,
        step=digits.step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True),
        on_spike=rt.SkipSpikes(window=32),
    )
    result = trainer.fit(learner, loader)

    # The rest uses only the spike's warning, which names the step to replay.
    step = int(re.search(r"replay\(learner, train, (\d+)\)", " ".join(result.warnings))[1])
    replay = trainer.replay(learner, loader, step)
    microbatch = max(replay.pieces, key=lambda microbatch: microbatch.loss)
    images, labels = microbatch.batch
    losses = torch.nn.functional.cross_entropy(replay.model(images), labels, reduction="none")
    print(f"Step {step} had a loss of {replay.recorded_loss:.4f}, and has {replay.loss:.4f} here.")
    worst = microbatch.indices[losses.argmax()]
    print(f"Worker {microbatch.rank} had the worst sample, which is number {worst}")


if __name__ == "__main__":
    main()
