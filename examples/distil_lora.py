"""Distils a language model into a smaller one with LoRA. Needs `transformers` and `peft`.

The teacher is frozen, and only the student's LoRA adapter is trained and saved. PEFT loads the
checkpoint as it is.
"""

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
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=1,
        checkpoints=rt.Checkpoints(weights="trainable"),
        params={
            "student": "distilbert/distilgpt2",  # A hub name or a folder.
            "teacher": "openai-community/gpt2",  # It must have the same tokens.
            "text": "",  # A text file; else Python's language reference.
            "paragraphs": 400,  # Use only this many.
            "lr": 2e-3,
        },
    )
    params = trainer.params

    tokenizer = AutoTokenizer.from_pretrained(params["student"])
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")

    def student():
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        return get_peft_model(AutoModelForCausalLM.from_pretrained(params["student"]), lora)

    train, valid = corpus.split(
        [*filter(None, corpus.paragraphs(params["text"]))][: params["paragraphs"]]
    )
    train = DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
    valid = DataLoader(valid, batch_size=16, collate_fn=collate)
    learner = rt.Learner(
        model=student,
        frozen={"teacher": lambda: AutoModelForCausalLM.from_pretrained(params["teacher"])},
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
        micro_batch_size=4,
    )
    with rt.keep_workers():
        before = trainer.evaluate(learner, {"before": valid})["before/loss"]
        result = trainer.fit(learner, train, valid)
    base = AutoModelForCausalLM.from_pretrained(params["student"])
    model = PeftModel.from_pretrained(base, result.checkpoint_path)
    print(tokenizer.decode(model.generate(**collate(["A class is"]), max_new_tokens=16)[0]))
    after = result.metrics["valid/loss"]
    print(f"Divergence from the teacher: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
