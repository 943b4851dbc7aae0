"""Tests Hugging Face models against its own `Trainer`, its own loaders and a plain loop."""

from functools import partial

import example_losses
import helpers
import peft
import pytest
import scenarios
import torch
import transformers as hf
from tiny_transformers import SIZES, TASKS, learner, llama, loader, sgd
from torch.utils.data import DataLoader

import raytrainer as rt


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    )


@pytest.mark.parametrize("task", TASKS)
def test_losses_match_the_hugging_face_trainer(trainer, tmp_path, task):
    class InOrder(hf.Trainer):
        def get_train_dataloader(self):
            return loader(task)

    torch.manual_seed(0)
    model = TASKS[task][0]()
    options = {"num_train_epochs": 2, "logging_steps": 1, "max_grad_norm": 0, "use_cpu": True}
    arguments = hf.TrainingArguments(
        tmp_path, lr_scheduler_type="constant", save_strategy="no", **options
    )
    hf_trainer = InOrder(model, arguments, optimizers=(sgd(model), None))
    hf_trainer.train()
    expected = [row["loss"] for row in hf_trainer.state.log_history if "loss" in row]
    for workers in (0, 2, 3):
        job = learner(TASKS[task][0], micro_batch_size=2)
        result = trainer(workers=workers, epochs=2).fit(job, loader(task))
        assert [row["loss"] for row in scenarios.curves(result)] == pytest.approx(
            expected, abs=1e-5
        )
        helpers.assert_close(result.model, model, 1e-5)
        assert result.warnings == []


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
def test_peft_loads_an_adapter_checkpoint(trainer, tmp_path, workers, strategy, weights):
    configured = trainer(
        workers=workers, strategy=strategy, checkpoints=rt.Checkpoints(weights=weights), epochs=2
    )
    dying = scenarios.dying(rt.transformers_step, tmp_path / "died", step=5)
    result = configured.fit(learner(lora, step=dying), loader())
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(llama(), result.checkpoint_path)
    assert_same_logits(loaded, result.model)
    expected = helpers.plain_loop(
        loader(), model=lora, step=lambda m, b: m(**b), optimizer=sgd, epochs=2
    )
    helpers.assert_close(result.model, expected, 1e-5)


@pytest.mark.parametrize("family", ["Bart", "Pegasus", "Mvp", "TrOCR"])
def test_decoder_that_does_not_shift_labels_counts_all_of_them(trainer, family):
    sizes = {"vocab_size": 20, "d_model": 8, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = getattr(hf, f"{family}Config")(**sizes, decoder_layers=1, dropout=0)
    model = partial(getattr(hf, f"{family}ForCausalLM"), config)
    result = trainer().fit(learner(model, micro_batch_size=2), loader())
    expected = helpers.plain_loop(loader(), model=model, step=lambda m, b: m(**b), optimizer=sgd)
    helpers.assert_close(result.model, expected, 1e-5)


def builtin_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("task", ["causal", "masked", "seq2seq", "classes"])
def test_builtin_loss_needs_no_loss_weight_and_gathers_nothing(trainer, task):
    expected = helpers.plain_loop(
        loader(task), model=TASKS[task][0], step=builtin_loss, optimizer=sgd
    )
    for workers, microbatch_size in ((3, None), (0, 2)):
        job = learner(TASKS[task][0], step=builtin_loss, micro_batch_size=microbatch_size)
        result = trainer(workers=workers).fit(job, loader(task), loader(task))
        helpers.assert_close(result.model, expected, 1e-5)
        with torch.no_grad():
            losses = [builtin_loss(expected.eval(), b) * len(b["labels"]) for b in loader(task)]
        assert result.metrics["valid/loss"] == pytest.approx(float(sum(losses)) / 14, rel=1e-5)
        assert "is a mean" in example_losses.methods(result)[-1]


@pytest.mark.parametrize("compile_options", [False, {"backend": "aot_eager"}])
def test_microbatches_with_very_different_label_counts_match_a_plain_loop(trainer, compile_options):
    def row(labelled):
        ids = torch.arange(32) * labelled % 19 + 1
        return {"input_ids": ids, "labels": ids.where(torch.arange(32) >= 32 - labelled, -100)}

    data = DataLoader([row(n) for n in (30, 28, 2, 1) * 2], 4)
    result = trainer().fit(
        learner(step=builtin_loss, micro_batch_size=2, compile=compile_options), data
    )
    expected = helpers.plain_loop(data, model=llama, step=builtin_loss, optimizer=sgd)
    helpers.assert_close(result.model, expected, 1e-5)


def test_load_balancing_loss_is_rejected_unless_batch_scope_is_local(trainer):
    def mixtral():
        options = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 4}
        return hf.MixtralForCausalLM(
            hf.MixtralConfig(**SIZES, **options, output_router_logits=True)
        )

    with pytest.raises(rt.ConfigError, match=r"\['loss'\] of model.*batch_scope"):
        trainer(workers=2).fit(learner(mixtral, step=builtin_loss), loader())
    local = learner(mixtral, step=builtin_loss, batch_scope="local")
    assert trainer(workers=2).fit(local, loader()).status == "completed"
