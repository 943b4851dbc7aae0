"""Distils a language model into a smaller one with LoRA. Needs `transformers` and `peft`.

The teacher is frozen, and only the student's LoRA adapter is trained and saved. PEFT loads the
checkpoint as it is.
"""

import argparse
from pathlib import Path

import corpus
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import raytrainer as rt


def step(model, batch):
    """Return the KL divergence from the teacher, averaged over the tokens that are not padding."""
    mask = batch["attention_mask"].bool()
    teacher_log_probs = rt.context().frozen["teacher"](**batch).logits[mask].log_softmax(1)
    log_probs = model(**batch).logits[mask].log_softmax(1)
    return F.kl_div(log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--teacher", default="openai-community/gpt2", help="with the same tokens")
    parser.add_argument("--text", type=Path, help="a text file; else Python's language reference")
    parser.add_argument("--paragraphs", type=int, default=400, help="use only this many")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--name")
    parser.add_argument("--storage-path", default="runs")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.student)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")

    def student():
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        return get_peft_model(AutoModelForCausalLM.from_pretrained(args.student), lora)

    train, valid = corpus.split([*filter(None, corpus.paragraphs(args.text))][: args.paragraphs])
    train = DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
    valid = DataLoader(valid, batch_size=16, collate_fn=collate)
    learner = rt.Learner(
        model=student,
        frozen={"teacher": lambda: AutoModelForCausalLM.from_pretrained(args.teacher)},
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=args.lr),
        micro_batch_size=4,
    )
    trainer = rt.Trainer(
        name=args.name,
        storage_path=args.storage_path,
        epochs=args.epochs,
        workers=args.workers,
        checkpoints=rt.Checkpoints(weights="trainable"),
    )
    with rt.keep_workers():
        before = trainer.evaluate(learner, {"before": valid})["before/loss"]
        result = trainer.fit(learner, train, valid)
    base = AutoModelForCausalLM.from_pretrained(args.student)
    model = PeftModel.from_pretrained(base, result.checkpoint_path)
    print(tokenizer.decode(model.generate(**collate(["A class is"]), max_new_tokens=16)[0]))
    after = result.metrics["valid/loss"]
    print(f"Divergence from the teacher: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
