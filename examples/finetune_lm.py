"""Fine-tunes a language model on a text's paragraphs. Needs the `transformers` package.

Paragraphs differ in length, and every token of a batch counts the same on any number of workers.

The model is built on the meta device and filled from its files, so with `--strategy fsdp` no
worker ever holds all of it.
"""

import corpus
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import raytrainer as rt

IGNORED = -100


def load(params):
    """Return the training and the validation paragraphs, each as a list of token ids."""
    tokenizer = AutoTokenizer.from_pretrained(params["model"])
    paragraphs = corpus.paragraphs(params["text"])
    encoded = tokenizer(paragraphs, truncation=True, max_length=params["max_length"])["input_ids"]
    return corpus.split([ids for ids in encoded if len(ids) > 1][: params["paragraphs"]])


def collate(sequences):
    """Pad the sequences, and shift them into inputs and next-token labels."""
    rows = [torch.tensor(ids) for ids in sequences]
    labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": pad_sequence([row[:-1] for row in rows], batch_first=True),
        "attention_mask": labels != IGNORED,
        "labels": labels,
    }


def step(model, batch):
    """Return the mean cross-entropy over the tokens that are not padding."""
    labels = batch["labels"]
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
    return rt.Output(loss, preds=logits, targets=labels)


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=1,
        metrics={"valid/perplexity": Perplexity(ignore_index=IGNORED)},
        params={
            "model": "distilbert/distilgpt2",  # A hub name or a folder.
            "text": "",  # A text file; else Python's language reference.
            "paragraphs": None,  # Use only this many.
            "max_length": 128,  # The tokens that are kept of a paragraph.
            "batch_size": 16,  # Over all workers.
            "lr": 1e-4,
        },
    )
    params = trainer.params

    train, valid = load(params)
    train = DataLoader(train, batch_size=params["batch_size"], shuffle=True, collate_fn=collate)
    valid = DataLoader(valid, batch_size=params["batch_size"], collate_fn=collate)
    config = AutoConfig.from_pretrained(params["model"])
    learner = rt.Learner(
        model=lambda: AutoModelForCausalLM.from_config(config),
        init=params["model"],
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
        scheduler=lambda optimizer, total: torch.optim.lr_scheduler.LinearLR(
            optimizer, start_factor=1, end_factor=0, total_iters=total
        ),
        micro_batch_size=4,  # This limits the logits' memory, and does not change the gradient.
        clip_norm=1.0,
    )
    with rt.keep_workers():
        before = trainer.evaluate(learner, {"before": valid})["before/perplexity"]
        after = trainer.fit(learner, train, valid).metrics["valid/perplexity"]
    print(f"Validation perplexity: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
