"""Aligns a chat model with direct preference optimization (DPO). Needs `transformers`.

The policy and its frozen reference are both sharded over the workers, and are built without memory.
Each line of a `--pairs` file is a JSON object with the texts "prompt", "chosen" and "rejected".
"""

import json
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import raytrainer as rt

CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"},
    **{"Norway": "Oslo", "Egypt": "Cairo", "Canada": "Ottawa", "Vietnam": "Hanoi"},
    **{"Spain": "Madrid", "Ghana": "Accra", "Chile": "Santiago", "Poland": "Warsaw"},
}
PAIRS = [  # These prefer a short answer to a long one.
    {
        "prompt": f"What is the capital of {country}?",
        "chosen": f"{city}.",
        "rejected": f"The capital of {country} is {city}.",
    }
    for country, city in CAPITALS.items()
]


def tokenize(tokenizer, prompt, answer):
    """Return a conversation's tokens, and labels in which only the answer's tokens count."""
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
    tokens = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"])
    return tokens, tokens.where(torch.arange(len(tokens)) >= start, -100)


def collate(tokenizer, pairs):
    """Return the tokens and labels of the chosen and the rejected answers, padded on the right."""
    batch = {}
    for side in ("chosen", "rejected"):
        rows = [tokenize(tokenizer, pair["prompt"], pair[side]) for pair in pairs]
        tokens, labels = zip(*rows, strict=True)
        batch[side] = pad_sequence(tokens, True), pad_sequence(labels, True, -100)
    return batch


def log_probability(model, tokens, labels):
    """Return each answer's log-probability. Padding on the right needs no attention mask."""
    logits = model(input_ids=tokens, use_cache=False).logits[:, :-1].float()
    losses = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(tokens), -1).sum(1)


def step(model, batch, beta):
    """Return the DPO loss, and log how often the policy prefers the chosen answer."""
    reference = rt.context().frozen["reference"]
    chosen, rejected = (
        beta * (log_probability(model, *batch[side]) - log_probability(reference, *batch[side]))
        for side in ("chosen", "rejected")
    )
    rt.context().log("preferred", (chosen > rejected).float().mean())
    return -F.logsigmoid(chosen - rejected).mean()


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=1,
        strategy="fsdp",
        params={
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "pairs": "",  # A JSON-lines file; else a few built-in pairs.
            "beta": 0.1,
            "lr": 1e-5,
            "batch_size": 4,
        },
    )
    params = trainer.params

    file = params["pairs"]
    lines = Path(file).read_text(encoding="utf-8-sig").split("\n") if file else []
    pairs = [json.loads(line) for line in lines if line.strip()] if file else PAIRS
    if len(pairs) < 2:
        raise SystemExit("--pairs needs at least two pairs, since some are held out")
    tokenizer = AutoTokenizer.from_pretrained(params["model"])
    config = AutoConfig.from_pretrained(params["model"])
    held_out = max(len(pairs) // 10, min(len(pairs) // 2, 4))
    loader = partial(
        DataLoader, batch_size=params["batch_size"], collate_fn=partial(collate, tokenizer)
    )
    train, valid = loader(pairs[held_out:], shuffle=True), loader(pairs[:held_out])

    def build():
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    learner = rt.Learner(
        model=build,
        init=params["model"],
        frozen={"reference": rt.Frozen(build, init=params["model"])},
        step=partial(step, beta=params["beta"]),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
    )
    result = trainer.fit(learner, train, valid)
    loss, preferred = result.metrics["valid/loss"], result.metrics["valid/preferred"]
    print(f"On held-out pairs the loss is {loss:.3f}, and {preferred:.2f} of them are ranked right")


if __name__ == "__main__":
    main()
