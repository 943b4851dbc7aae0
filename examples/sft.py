"""Fine-tunes a chat model on conversations with LoRA. Needs `transformers` and `peft`.

Only the assistant's turns count in the loss. Each worker packs its share of a batch into one row,
so nothing is padded. The export has the adapter merged in, and any transformers tool can serve it.
"""

import json
from pathlib import Path

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import raytrainer as rt

EXAMPLES = {
    "Who are you?": "I am Pip, the lighthouse robot.",
    "What is your name?": "My name is Pip.",
    "Where do you live?": "I live on Gull Island.",
    "What do you do all night?": "I keep the lamp turning.",
}


def read_conversations(path):
    """Return each conversation as a list of messages, from a file or else from `EXAMPLES`."""
    if path:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        return [json.loads(line)["messages"] for line in lines if line.strip()]
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in EXAMPLES.items()
    ]


def tokenize(tokenizer, messages):
    """Apply the chat template, and mask the labels of everything but the assistant's turns."""

    def encode(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"]

    ids = encode(messages)
    labels = [-100] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(encode(messages[:turn], add_generation_prompt=True))
            stop = len(encode(messages[: turn + 1]))
            labels[start:stop] = ids[start:stop]
    return {"input_ids": ids, "labels": labels}


def main():
    trainer = rt.Trainer.from_cli(
        workers=2,
        epochs=6,
        checkpoints=rt.Checkpoints(weights="trainable"),
        params={
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",  # Or a folder.
            "data": "",  # A JSON-lines file of {"messages": [...]}.
            "output": "sft-model",  # The folder for the export.
            "batch_size": 4,  # Conversations, over all workers.
            "lr": 2e-3,
        },
    )
    params = trainer.params
    output = params.pop("output")  # It is no part of the run, and may change at a resume.

    tokenizer = hf.AutoTokenizer.from_pretrained(params["model"])
    config = hf.AutoConfig.from_pretrained(params["model"])
    conversations = read_conversations(params["data"])
    rows = [tokenize(tokenizer, messages) for messages in conversations]
    pack = hf.DataCollatorWithFlattening()
    train = DataLoader(rows, batch_size=params["batch_size"], shuffle=True, collate_fn=pack)

    def model():
        base = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
        return get_peft_model(base, lora)

    learner = rt.Learner(
        model=model,
        init=params["model"],
        processor=tokenizer,
        step=rt.transformers_step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=params["lr"], fused=True),
        clip_norm=1.0,
    )
    folder = trainer.fit(learner, train).export(output, merge_adapter=True)

    chat = hf.pipeline("text-generation", folder)
    reply = chat(conversations[0][:-1], max_new_tokens=32, do_sample=False)
    print(reply[0]["generated_text"][-1]["content"])


if __name__ == "__main__":
    main()
