"""Fine-tunes a sentence encoder to match each paragraph's two halves. Needs `transformers`.

The other halves in the batch are the negatives, so the loss must see the global batch. `encode`
gathers its embeddings from all workers, and each worker holds activations for only 16 pairs.
"""

import corpus
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import raytrainer as rt


class Encoder(nn.Module):
    """Embeds a text as the normalized sum of its token states."""

    def __init__(self, name):
        super().__init__()
        self.body = AutoModel.from_pretrained(name)
        self.log_scale = nn.Parameter(torch.tensor(3.0))  # The loss's learned temperature.

    def forward(self, tokens):
        hidden = self.body(**tokens).last_hidden_state
        return F.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))


def encode(model, batch):
    """Embed both halves of each paragraph in a microbatch."""
    return model(batch[0]), model(batch[1])


def step(model, encoded):
    """Return the symmetric contrastive loss over the embeddings of the global batch."""
    first, second = encoded
    logits = first @ second.T * model.log_scale.exp()
    targets = torch.arange(len(logits), device=logits.device)
    rt.context().log("matched", (logits.argmax(1) == targets).float().mean())
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=2,
        params={
            "model": "sentence-transformers/all-MiniLM-L6-v2",
            "text": "",  # A text file; else Python's language reference.
            "paragraphs": None,  # Use only this many.
            "batch_size": 128,  # Over all workers.
            "lr": 5e-5,
        },
    )
    params = trainer.params

    tokenizer = AutoTokenizer.from_pretrained(params["model"])
    options = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}

    def collate(pairs):
        return [tokenizer(list(halves), **options) for halves in zip(*pairs, strict=True)]

    texts = [
        words for words in map(str.split, corpus.paragraphs(params["text"])) if len(words) >= 16
    ]
    pairs = [(" ".join(w[: len(w) // 2]), " ".join(w[len(w) // 2 :])) for w in texts]
    train, valid = corpus.split(pairs[: params["paragraphs"]])
    train = DataLoader(train, batch_size=params["batch_size"], shuffle=True, collate_fn=collate)
    valid = DataLoader(valid, batch_size=params["batch_size"], collate_fn=collate)
    learner = rt.Learner(
        model=lambda: Encoder(params["model"]),
        encode=encode,
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
        micro_batch_size=16,
    )
    with rt.keep_workers():
        before = trainer.evaluate(learner, {"before": valid})["before/loss"]
        after = trainer.fit(learner, train, valid).metrics["valid/loss"]
    print(f"Validation loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
