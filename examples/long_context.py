"""Fine-tunes a language model on long rows of packed documents. Needs `transformers`.

The context peers each compute a part of every row, and `grad_checkpointing` keeps only each block's
input. Add `--workers 4 --tensor_parallel 2` to split the layers too. The result stays the same.
"""

from pydoc_data.topics import topics

import corpus
import torch
import transformers as hf
from torch.utils.data import DataLoader

import raytrainer as rt


def pack(documents, length):
    """Join the documents, and cut them into rows of `length` tokens.

    Each document's positions start at 0, which keeps it from attending to the others. So do those
    of the rest of a document that the previous row has cut off.
    """
    ids = torch.tensor([token for document in documents for token in document])
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    rows = []
    for row_ids, row_positions in zip(ids.split(length), positions.split(length), strict=True):
        row_positions = row_positions.minimum(torch.arange(len(row_ids)))
        labels = row_ids.where(row_positions > 0, -100)  # Nothing predicts a first token.
        rows.append({"input_ids": row_ids, "position_ids": row_positions, "labels": labels})
    return rows[: len(ids) // length]


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        context_parallel=2,
        epochs=1,
        params={
            "model": "HuggingFaceTB/SmolLM2-135M",  # A hub name or a folder.
            "length": 4096,  # The tokens in a row, over all context peers.
            "rows": None,  # Use only this many.
            "batch_size": 1,  # Rows, over all workers.
            "lr": 1e-4,
        },
    )
    params = trainer.params

    tokenizer = hf.AutoTokenizer.from_pretrained(params["model"])
    chapters = dict.fromkeys(topics.values())  # Python's language reference has some twice.
    texts = [text + tokenizer.eos_token for text in chapters]
    documents = tokenizer(texts, verbose=False)["input_ids"]  # They may be longer than a row.
    parts = corpus.split(pack(documents, params["length"])[: params["rows"]])
    train = DataLoader(parts[0], batch_size=params["batch_size"], shuffle=True)
    valid = DataLoader(parts[1], batch_size=params["batch_size"])

    config = hf.AutoConfig.from_pretrained(params["model"])
    learner = rt.Learner(
        model=lambda: hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        init=params["model"],
        step=rt.transformers_step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
        grad_checkpointing=True,
        clip_norm=1.0,
    )
    with rt.keep_workers():
        before = trainer.evaluate(learner, {"before": valid})["before/loss"]
        after = trainer.fit(learner, train, valid).metrics["valid/loss"]
    print(f"Validation loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
