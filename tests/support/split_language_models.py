"""Builds tiny language models and batches for context and tensor parallelism, and their oracle."""

from functools import partial

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import raytrainer as rt

VOCABULARY = 37  # No number of peers divides it.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # Attention is then far from uniform.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
GPT2 |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
GPT2_PLAN = {
    "transformer.wte": "embedding_rowwise",
    "transformer.h.*.attn.c_attn": "colwise_gather_output",
    "transformer.h.*.attn.c_proj": "rowwise_split_input",
    "transformer.h.*.mlp.c_fc": "colwise",
    "transformer.h.*.mlp.c_proj": "rowwise",
}
CONFIGS = {
    "llama": partial(hf.LlamaConfig, **SIZES, tie_word_embeddings=True),
    "qwen3": partial(hf.Qwen3Config, **SIZES, head_dim=4, attention_bias=True),
    "mistral": partial(hf.MistralConfig, **SIZES, sliding_window=3),
    "gemma2": partial(
        hf.Gemma2Config,
        **SIZES,
        head_dim=4,
        sliding_window=4,
        attn_logit_softcapping=0.5,
        attn_implementation="eager",
    ),
    "phi3": partial(hf.Phi3Config, **SIZES),
    "gpt2": partial(hf.GPT2Config, **GPT2),
}


def build(family, **changes):
    return hf.AutoModelForCausalLM.from_config(CONFIGS[family](**changes))


def with_lora(family):
    import peft

    targets = ["q_proj", "o_proj", "down_proj", "lm_head", "embed_tokens"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(build(family), config)


def pad_right(rows):
    ids = pad_sequence(rows, True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


def pad_left(rows):
    """Pad to a fixed length, so that a token's position does not depend on the other rows."""
    ids = pad_sequence([*rows, torch.ones(21)], True, padding_side="left")[:-1]
    is_real = ids > 0
    is_predicted = is_real & (is_real.cumsum(1) > 1)
    return {"input_ids": ids, "attention_mask": is_real, "labels": ids.where(is_predicted, -100)}


def pack(rows):
    """Join the rows into one, in which each document's positions start at 0."""
    ids, positions = torch.cat(rows), torch.cat([torch.arange(len(row)) for row in rows])
    labels = ids.where(positions > 0, -100)
    return {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}


COLLATORS = {"right": pad_right, "left": pad_left, "packed": pack}


def loader(form="right", samples=7, batch_size=3, longest=11, seed=0):
    """Return batches of rows of different lengths, of which the last batch is smaller."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, longest + 1, (samples,), generator=generator)
    rows = [torch.randint(1, VOCABULARY, (n,), generator=generator) for n in lengths.tolist()]
    return DataLoader(rows, batch_size, collate_fn=COLLATORS[form])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def learner(model="llama", **overrides):
    model = partial(build, model) if isinstance(model, str) else model
    return rt.Learner(
        **{"model": model, "step": rt.transformers_step, "optimizer": sgd} | overrides
    )


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def plain_loop(
    model,
    batches,
    *,
    step=own_loss,
    optimizer=sgd,
    clip_norm=None,
    epochs=1,
    accumulation=1,
    device="cpu",
):
    """Train as one would without raytrainer, and return the model."""
    torch.manual_seed(0)
    model = (build(model) if isinstance(model, str) else model()).to(device).train()
    built = optimizer(model)
    optimizers = built if isinstance(built, list) else [built]
    batches = [{name: value.to(device) for name, value in batch.items()} for batch in batches]
    for _ in range(epochs):
        for start in range(0, len(batches), accumulation):
            group = batches[start : start + accumulation]
            counts = [(batch["labels"][:, 1:] != -100).sum() for batch in group]
            model.zero_grad()
            for batch, count in zip(group, counts, strict=True):
                (step(model, batch) * (count / sum(counts))).backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            for item in optimizers:
                item.step()
    return model.cpu()


def mean_loss(model, batches):
    """Return the loss over all labels of `batches`, as validation reports it."""
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    with torch.no_grad():
        losses = [own_loss(model.eval(), batch).item() for batch in batches]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def layout(workers, context=1, tensor=1, strategy="ddp", family=None):
    """Return a trainer's settings for this layout. GPT-2 has no tensor-parallel plan of its own."""
    plan = GPT2_PLAN if family == "gpt2" else None
    return {
        "workers": workers,
        "context_parallel": context,
        "tensor_parallel": rt.TensorParallel(tensor, plan),
        "strategy": strategy,
    }
