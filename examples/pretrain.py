"""Pretrains a small language model on a shuffled stream. Needs `transformers` and `datasets`.

The model reads bytes of prose and code from Python's reference and standard library, and has a
validation set for each. If you stop it, the same `--name` resumes with the very next batch.
"""

import sysconfig
from pathlib import Path

import corpus
import datasets
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, get_cosine_schedule_with_warmup

import raytrainer as rt

LENGTH = 128


def rows(texts):
    """Split the texts into a dataset of byte strings of equal length."""
    data = "\n".join(texts).encode()
    starts = range(0, len(data) - LENGTH, LENGTH)
    return datasets.Dataset.from_dict({"bytes": [data[i : i + LENGTH] for i in starts]})


def collate(batch):
    ids = torch.tensor([list(row["bytes"]) for row in batch])
    return {"input_ids": ids, "labels": ids}


class LogSample(rt.Callback):
    """Logs a generated text after each validation."""

    def on_validation_end(self, context):
        if context.rank == 0:
            prompt = torch.tensor([list(b"The ")], device=context.device)
            ids = context.model.generate(prompt, max_new_tokens=80, do_sample=True, top_k=5)
            context.log("sample", bytes(ids[0].tolist()).decode(errors="replace"))


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        max_steps=400,
        validate_every=rt.Every(steps=100),
        callbacks=[LogSample()],
        params={"width": 128},
    )
    width = trainer.params["width"]

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    texts = {"prose": corpus.paragraphs(), "code": [path.read_text("utf-8") for path in modules]}
    parts = {name: rows(text).train_test_split(64, shuffle=False) for name, text in texts.items()}
    stream = datasets.concatenate_datasets([part["train"] for part in parts.values()])
    stream = stream.to_iterable_dataset(num_shards=32).shuffle(seed=0, buffer_size=2000)
    train = DataLoader(stream, batch_size=32, collate_fn=collate)
    valid = {name: DataLoader(part["test"], 32, collate_fn=collate) for name, part in parts.items()}

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 256}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    learner = rt.Learner(
        model=lambda: AutoModelForCausalLM.from_config(config),
        step=rt.transformers_step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True),
        scheduler=lambda optimizer, total: get_cosine_schedule_with_warmup(
            optimizer, total // 20, total
        ),
        clip_norm=1.0,
    )
    result = trainer.fit(learner, train, valid)
    print(f"from_pretrained loads {result.checkpoint_path}")
    print("Validation loss:", *(f"{n} {result.metrics[f'valid/{n}/loss']:.3f}" for n in valid))


if __name__ == "__main__":
    main()
