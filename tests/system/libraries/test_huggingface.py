"""Hugging Face's models. The oracles are its own trainer and its own loaders."""

from functools import partial

import example_losses
import helpers
import peft
import pytest
import scenarios
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import raytrainer as rt

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SIZES | {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}


def llama():
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**SIZES, intermediate_size=8, tie_word_embeddings=True)
    )


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    )


KINDS = {  # The model, and the labels of a row of tokens.
    "causal": (llama, lambda ids: ids),
    "masked": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
        lambda ids: ids.where(ids > 9, -100),
    ),
    "seq2seq": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(**T5, dropout_rate=0, decoder_start_token_id=0)
        ),
        lambda ids: ids.flip(0)[1:],
    ),
    "classes": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT)),
        lambda ids: ids[0] % 2,
    ),
    "regression": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=1)),
        lambda ids: ids[0] / 20,
    ),
}


def rows():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 20, (2 + n % 5,), generator=generator) for n in range(14)]


def collate(label, rows):
    ids, labels = pad_sequence(rows, True), list(map(label, rows))
    labels = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}


def loader(kind="causal"):
    return DataLoader(rows(), 6, collate_fn=partial(collate, KINDS[kind][1]))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def learner(model=llama, **overrides):
    return rt.Learner(
        **{"model": model, "step": rt.transformers_step, "optimizer": sgd} | overrides
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_losses_are_those_of_its_own_trainer(trainer, tmp_path, kind):
    class InOrder(hf.Trainer):
        def get_train_dataloader(self):
            return loader(kind)

    torch.manual_seed(0)
    model = KINDS[kind][0]()
    options = {"num_train_epochs": 2, "logging_steps": 1, "max_grad_norm": 0, "use_cpu": True}
    arguments = hf.TrainingArguments(
        tmp_path, lr_scheduler_type="constant", save_strategy="no", **options
    )
    theirs = InOrder(model, arguments, optimizers=(sgd(model), None))
    theirs.train()
    expected = [row["loss"] for row in theirs.state.log_history if "loss" in row]
    for workers in (0, 2, 3):
        given = learner(KINDS[kind][0], micro_batch_size=2)
        result = trainer(workers=workers, epochs=2).fit(given, loader(kind))
        assert [row["loss"] for row in scenarios.curves(result)] == pytest.approx(
            expected, abs=1e-5
        )
        helpers.assert_close(result.model, model, 1e-5)
        assert result.warnings == []


def test_a_step_may_return_the_models_output(trainer):
    def step(model, batch):
        return model(**batch)

    given, data = learner(KINDS["classes"][0], step=step), loader("classes")
    hits = {"hits": lambda output: (output.preds.argmax(1) == output.targets).float().mean()}
    own = trainer(workers=2, metrics=hits)
    result = own.fit(given, data, data)
    model = helpers.plain_loop(data, model=given.model, step=step, optimizer=sgd)
    helpers.assert_close(result.model, model)
    logits = torch.cat([model(**batch).logits for batch in data])
    torch.testing.assert_close(own.predict(given, data), logits)
    labels = torch.cat([batch["labels"] for batch in data])
    assert result.metrics["valid/hits"] == pytest.approx(
        (logits.argmax(1) == labels).float().mean()
    )


def assert_same_logits(loaded, model):
    batch = next(iter(loader()))
    assert torch.equal(loaded.eval()(**batch).logits, model.eval()(**batch).logits)


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (3, "fsdp")])
def test_from_pretrained_loads_a_checkpoint(trainer, workers, strategy):
    settings = {"workers": workers, "strategy": strategy, "epochs": 2}
    result = scenarios.resumed(trainer, learner(), loader(), stop=4, **settings)
    loaded, info = hf.AutoModelForCausalLM.from_pretrained(
        result.checkpoint_path, output_loading_info=True
    )
    assert not any(info.values())
    assert_same_logits(loaded, result.model)
    helpers.assert_same_bits(loaded, trainer(**settings).fit(learner(), loader()).model)


@pytest.mark.parametrize(
    ("workers", "strategy", "weights"), [(0, "ddp", "all"), (3, "fsdp", "trainable")]
)
def test_peft_loads_an_adapters_checkpoint(trainer, tmp_path, workers, strategy, weights):
    own = trainer(
        workers=workers, strategy=strategy, checkpoints=rt.Checkpoints(weights=weights), epochs=2
    )
    dying = scenarios.dying(rt.transformers_step, tmp_path / "died", step=5)
    result = own.fit(learner(lora, step=dying), loader())
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(llama(), result.checkpoint_path)
    assert_same_logits(loaded, result.model)
    expected = helpers.plain_loop(
        loader(), model=lora, step=lambda m, b: m(**b), optimizer=sgd, epochs=2
    )
    helpers.assert_close(result.model, expected, 1e-5)


def test_a_batch_without_labels_is_predicted_but_not_trained_on(trainer):
    data = DataLoader([{"input_ids": torch.arange(3)}] * 4, 2)
    assert trainer().predict(learner(), data).shape == (4, 3, 20)
    with pytest.raises(rt.ConfigError, match="Add labels"):
        trainer().fit(learner(), data)


def test_a_checkpoint_that_leaves_weights_out_does_not_pass_for_a_whole_model(trainer):
    def headed():
        model = KINDS["classes"][0]()
        model.bert.requires_grad_(False)
        return model

    own = trainer(checkpoints=rt.Checkpoints(weights="trainable"))
    result = own.fit(learner(headed), loader("classes"))
    with pytest.raises((OSError, ValueError), match=r"config\.json"):
        hf.AutoModelForSequenceClassification.from_pretrained(result.checkpoint_path)


@pytest.mark.parametrize("family", ["Bart", "Pegasus", "Mvp", "TrOCR"])
def test_a_decoder_that_does_not_shift_its_labels_counts_them_all(trainer, family):
    sizes = {"vocab_size": 20, "d_model": 8, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = getattr(hf, f"{family}Config")(**sizes, decoder_layers=1, dropout=0)
    model = partial(getattr(hf, f"{family}ForCausalLM"), config)
    result = trainer().fit(learner(model, micro_batch_size=2), loader())
    expected = helpers.plain_loop(loader(), model=model, step=lambda m, b: m(**b), optimizer=sgd)
    helpers.assert_close(result.model, expected, 1e-5)


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq", "classes"])
def test_a_models_own_loss_needs_no_weight_and_gathers_nothing(trainer, kind):
    expected = helpers.plain_loop(loader(kind), model=KINDS[kind][0], step=own_loss, optimizer=sgd)
    for workers, micro in ((3, None), (0, 2)):
        given = learner(KINDS[kind][0], step=own_loss, micro_batch_size=micro)
        result = trainer(workers=workers).fit(given, loader(kind), loader(kind))
        helpers.assert_close(result.model, expected, 1e-5)
        with torch.no_grad():
            losses = [own_loss(expected.eval(), b) * len(b["labels"]) for b in loader(kind)]
        assert result.metrics["valid/loss"] == pytest.approx(float(sum(losses)) / 14, rel=1e-5)
        assert "is a mean" in example_losses.methods(result)[-1]


@pytest.mark.parametrize("compiling", [False, {"backend": "aot_eager"}])
def test_rows_with_very_different_numbers_of_labels(trainer, compiling):
    def row(labelled):
        ids = torch.arange(32) * labelled % 19 + 1
        return {"input_ids": ids, "labels": ids.where(torch.arange(32) >= 32 - labelled, -100)}

    data = DataLoader([row(n) for n in (30, 28, 2, 1) * 2], 4)
    result = trainer().fit(learner(step=own_loss, micro_batch_size=2, compile=compiling), data)
    expected = helpers.plain_loop(data, model=llama, step=own_loss, optimizer=sgd)
    helpers.assert_close(result.model, expected, 1e-5)


def test_a_load_balancing_loss_is_refused(trainer):
    def mixtral():
        options = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 4}
        return hf.MixtralForCausalLM(
            hf.MixtralConfig(**SIZES, **options, output_router_logits=True)
        )

    with pytest.raises(rt.ConfigError, match=r"\['loss'\] of model.*batch_scope"):
        trainer(workers=2).fit(learner(mixtral, step=own_loss), loader())
    local = learner(mixtral, step=own_loss, batch_scope="local")
    assert trainer(workers=2).fit(local, loader()).status == "completed"


def test_a_language_models_logits_are_never_gathered(trainer):
    def model():
        return hf.LlamaForCausalLM(
            hf.LlamaConfig(**SIZES | {"vocab_size": 1000}, intermediate_size=8)
        )

    def step(model, batch):
        logits = model(batch["input_ids"]).logits
        return (logits - logits.mean(0)).square().mean()

    with pytest.raises(rt.ConfigError, match=r"\['logits'\] holds a language model's logits"):
        trainer().fit(learner(model, step=step, micro_batch_size=3), loader())
