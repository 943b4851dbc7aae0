"""What is particular to context parallelism: its outputs, its balance and its refusals."""

from functools import partial

import helpers
import pytest
import split_language_models as lm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import raytrainer as rt
from raytrainer.distributed.context_parallel import attention
from raytrainer.distributed.context_parallel.assignment import TokenAssignment

TWO_PEERS = lm.layout(2, context=2)


def assert_matches_plain_loop(trainer, model, data, step=lm.own_loss):
    result = trainer(**TWO_PEERS).fit(lm.learner(model, step=step), data)
    helpers.assert_close(result.model, lm.plain_loop(model, data, step=step), 2e-5)


@pytest.mark.parametrize("peers", [2, 3, 4])
def test_every_peer_gets_the_same_share_of_causal_attention(peers):
    assignment = TokenAssignment(48 * peers, peers)
    keys_seen = {int((assignment.local_indices(rank) + 1).sum()) for rank in range(peers)}
    assert len(keys_seen) == 1


@pytest.mark.parametrize(("family", "form"), [("mistral", "left"), ("gemma2", "packed")])
def test_sequence_of_many_query_blocks(trainer, monkeypatch, family, form):
    monkeypatch.setattr(attention, "_HOST_BLOCK_LENGTH", 2)
    assert_matches_plain_loop(trainer, family, lm.loader(form, longest=20))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def masked_in_place(logits, labels):
    logits[..., 0] = -5.0
    logits.mul_(0.5)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def changed_through_a_view(logits, labels):
    shifted = logits[:, 1:]
    logits[:, 1].mul_(0.5)
    logits[..., :3].add_(1)
    logits, labels = shifted, labels[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


LOSSES = {
    "log-probabilities": lambda logits, labels: (
        -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[labels > 0].mean()
    ),
    "selected tokens": lambda logits, labels: F.cross_entropy(
        logits[labels > 0] / 2, labels[labels > 0], label_smoothing=0.1
    ),
    "z-loss": lambda logits, labels: logits.float().logsumexp(dim=-1).square().mean(),
    "last token": lambda logits, labels: F.cross_entropy(logits[:, -1, :], labels[:, 1]),
    "some features": lambda logits, labels: logits[..., :3].square().mean(),
    "a token twice": lambda logits, labels: F.cross_entropy(logits[0, [0, 0]], labels[0, :2]),
    "a Function": lambda logits, labels: Doubled.apply(logits).square().mean(),
    "in place": masked_in_place,
    "through a view": changed_through_a_view,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_any_use_of_the_logits_is_exact(trainer, loss):
    def step(model, batch):
        return loss(model(batch["input_ids"], batch["attention_mask"]).logits, batch["labels"])

    assert_matches_plain_loop(trainer, "llama", lm.loader(), step)


def test_classifier_on_a_decoder(trainer):
    def step(model, batch):
        return lm.own_loss(model, batch | {"labels": batch["input_ids"][:, 0] % 2})

    def model():
        return hf.LlamaForSequenceClassification(lm.CONFIGS["llama"]())

    assert_matches_plain_loop(trainer, model, lm.loader(), step)


def test_experts_with_a_load_balancing_loss(trainer):
    def model():
        experts = {"num_local_experts": 4, "output_router_logits": True, "intermediate_size": 8}
        return hf.MixtralForCausalLM(hf.MixtralConfig(**lm.SIZES | experts))

    assert_matches_plain_loop(trainer, model, lm.loader())


def test_rotary_embedding_that_adapts_to_the_length(trainer):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = partial(lm.build, "llama", rope_parameters=rope, max_position_embeddings=4)
    assert_matches_plain_loop(trainer, model, lm.loader(samples=3, longest=20))


class SilentConvolution(nn.Conv1d):
    """Mixes tokens only in training, and through weights that are still 0."""

    def __init__(self):
        super().__init__(16, 16, 2, padding=1)
        nn.init.zeros_(self.weight)

    def forward(self, hidden):
        return super().forward(hidden.mT)[..., :-1].mT if self.training else hidden


class OwnPositions(nn.Module):
    """Changes the tokens beyond the first 60 of its input."""

    def forward(self, hidden):
        return hidden + (torch.arange(hidden.shape[1]) > 60)[:, None]


def llama_with(layer):
    model = lm.build("llama")
    model.model.layers[0].mlp = layer()
    return model


def hooked_llama():
    model = lm.build("llama")
    model.model.embed_tokens.register_forward_hook(lambda module, args, x: x / x.shape[1])
    return model


class OwnAttention(nn.Linear):
    def forward(self, inputs):
        return F.scaled_dot_product_attention(*[super().forward(inputs)] * 3, is_causal=True)


REFUSED = {
    "recurrent": (
        lambda: hf.MambaForCausalLM(
            hf.MambaConfig(vocab_size=lm.VOCABULARY, hidden_size=8, num_hidden_layers=1)
        ),
        "MambaModel: it relates tokens other than through",
    ),
    "convolution": (partial(llama_with, SilentConvolution), "relates tokens other than through"),
    "own positions": (partial(llama_with, OwnPositions), "by its index in the input"),
    "hook": (hooked_llama, "hook on embed_tokens would see only one worker's tokens"),
    "own attention": (partial(OwnAttention, 4, 4), "OwnAttention contains none"),
}


@pytest.mark.parametrize(("model", "message"), REFUSED.values(), ids=REFUSED)
def test_model_that_cannot_be_split_is_refused_before_the_first_update(trainer, model, message):
    data = [lm.pad_right([torch.arange(100) % 30 + 1])]
    with pytest.raises(rt.ConfigError, match=message):
        trainer(**TWO_PEERS, callbacks=[helpers.At(1, pytest.fail)]).fit(
            lm.learner(model), torch.utils.data.DataLoader(data, None)
        )


def test_mask_of_four_dimensions_is_refused(trainer):
    def step(model, batch):
        length = batch["input_ids"].shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
        return lm.own_loss(model, batch | {"attention_mask": mask})

    with pytest.raises(rt.ConfigError, match="instead of passing a 4D mask"):
        trainer(**TWO_PEERS).fit(lm.learner(step=step), lm.loader())


def test_output_that_a_hook_uses_on_one_rank_is_refused(trainer):
    def step(model, batch):
        output = model(**batch)
        vars(model)["last_logits"] = output.logits
        return output.loss

    hook = helpers.At(1, lambda context: context.model.last_logits.sum(), rank=0)
    with pytest.raises(rt.ConfigError, match="used after its step"):
        trainer(**TWO_PEERS, callbacks=[hook]).fit(lm.learner(step=step), lm.loader())
