"""What holds under context parallelism, tensor parallelism and both, with DDP and with FSDP."""

from functools import partial

import helpers
import pyarrow.parquet as pq
import pytest
import split_language_models as lm
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import raytrainer as rt

LAYOUTS = {
    "context": lm.layout(4, context=2),
    "tensor": lm.layout(4, tensor=2),
    "context-fsdp": lm.layout(4, context=2, strategy="fsdp"),
    "tensor-fsdp": lm.layout(4, tensor=2, strategy="fsdp"),
    "both-fsdp": lm.layout(4, 2, 2, "fsdp"),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
_SOME = ["context", "tensor", "both-fsdp"]
some_layouts = pytest.mark.parametrize("layout", [LAYOUTS[name] for name in _SOME], ids=_SOME)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def muon_and_adamw(model):
    matrices = [p for name, p in model.named_parameters() if "proj" in name and p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, 1e-2), torch.optim.AdamW(others, 1e-2, eps=1e-3)]


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), 1e-2)


def shifted_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def penalized_loss(model, batch):
    return lm.own_loss(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())


def tied_head_loss(model, batch):
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    logits = hidden @ model.model.embed_tokens.weight.T
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


@some_layouts
@pytest.mark.parametrize("step", [shifted_loss, penalized_loss, tied_head_loss])
def test_own_step_function_matches_the_plain_loop(trainer, layout, step):
    result = trainer(**layout).fit(lm.learner(step=step), lm.loader())
    helpers.assert_close(result.model, lm.plain_loop("llama", lm.loader(), step=step), 2e-5)


@some_layouts
def test_lora_matches_the_plain_loop_and_resumes(trainer, layout):
    model = partial(lm.with_lora, "qwen3")
    checkpoints = rt.Checkpoints(weights="trainable")
    for steps in (1, 3):
        runner = trainer(**layout, name="lora", max_steps=steps, checkpoints=checkpoints)
        result = runner.fit(lm.learner(model, clip_norm=0.5), lm.loader())
    helpers.assert_close(result.model, lm.plain_loop(model, lm.loader(), clip_norm=0.5), 2e-5)


@every_layout
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_as_close_to_full_precision_as_one_worker(trainer, layout, precision):
    def distance(**settings):
        learner = lm.learner(precision=precision, grad_checkpointing=True)
        result = trainer(**settings, max_steps=12, epochs=4).fit(learner, lm.loader())
        return torch.nn.utils.parameters_to_vector(result.model.parameters())

    single, split = distance(), distance(**layout)
    torch.manual_seed(0)
    start = torch.nn.utils.parameters_to_vector(lm.build("llama").parameters())
    assert (split - single).norm() < 0.1 * (single - start).norm()


@pytest.mark.parametrize("optimizer", [adamw, adafactor])
def test_a_run_may_change_its_layout_at_every_resume(trainer, optimizer):
    """Every resume but one is within an epoch. Adafactor needs whole tensors."""
    layouts = [*LAYOUTS.values(), {}, lm.layout(3, tensor=3), lm.layout(2, strategy="fsdp")]
    learner = lm.learner("qwen3", optimizer=optimizer, ema=0.9)
    settings = {"epochs": 2, "metrics": {"labels": lambda output: output.targets.float().mean()}}
    train, valid = lm.loader(samples=12), lm.loader(seed=1)
    expected = trainer(**settings).fit(learner, train, valid)
    for step, layout in enumerate(layouts, 1):
        stop = [helpers.stop_at(step)] * (step < len(layouts))
        runner = trainer(**layout, **settings, name="moving", callbacks=stop)
        result = runner.fit(learner, train, valid)
    helpers.assert_close(result.model, expected.model, 1e-4)
    for name in ("train/loss", "valid/loss"):
        assert result.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [lm.layout(3, strategy="fsdp"), LAYOUTS["tensor"], LAYOUTS["both-fsdp"]],
    ids=["fsdp", "tensor", "both"],
)
def test_muon_gets_whole_tensors(trainer, layout):
    """Muon orthogonalizes in bfloat16, so rounding in the gradient moves its result further."""
    learner = lm.learner(optimizer=muon_and_adamw)
    for steps in (1, 3):
        result = trainer(**layout, name="muon", max_steps=steps).fit(learner, lm.loader())
    expected = lm.plain_loop("llama", lm.loader(), optimizer=muon_and_adamw)
    helpers.assert_close(result.model, expected, 1e-3)


@some_layouts
def test_metrics_and_logged_numbers_count_each_sample_once(trainer, layout):
    class Tokens(MeanMetric):
        def update(self, preds, targets):
            super().update((targets != -100).sum(1).float())

        def compute(self):
            return self.weight

    def accuracy(output):
        return (output.preds.argmax(-1) == output.targets)[output.targets != -100].float().mean()

    def fit(**settings):
        metrics = {"rows": Tokens(), "accuracy": accuracy}
        runner = trainer(**settings, metrics=metrics, callbacks=[helpers.Counter()])
        return runner.fit(lm.learner(), lm.loader(), lm.loader(seed=1))

    result, expected = fit(**layout), fit()
    assert result.metrics["train/rows"] == result.metrics["valid/rows"] == 7
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-5)


@some_layouts
def test_evaluate_predict_and_export_give_the_trained_model(trainer, layout, tmp_path):
    rows = torch.randint(1, lm.VOCABULARY, (7, 9), generator=torch.Generator().manual_seed(0))
    data = DataLoader(list(rows), 3, collate_fn=lm.pad_right)
    runner, learner = trainer(**layout, name="run"), lm.learner()
    result, expected = runner.fit(learner, data), lm.plain_loop("llama", data).eval()
    loss = runner.evaluate(learner, {"test": data})["test/loss"]
    assert loss == pytest.approx(lm.mean_loss(expected, data), rel=1e-5)
    logits = expected(rows).logits.detach()
    torch.testing.assert_close(runner.predict(learner, data), logits, rtol=1e-4, atol=1e-4)
    runner.predict(learner, data, output=tmp_path / "predictions")
    assert sorted(pq.read_table(tmp_path / "predictions")["index"].to_pylist()) == list(range(7))
    result.export(tmp_path / "exported")
    helpers.assert_close(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), expected, 2e-5
    )


@some_layouts
def test_predict_step_may_generate(trainer, layout):
    def generate(model, batch):
        return model.generate(batch, max_new_tokens=4, min_new_tokens=4, do_sample=False)

    rows = torch.randint(3, lm.VOCABULARY, (5, 6), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    expected = generate(lm.build("llama").eval(), rows)
    predicted = trainer(**layout).predict(lm.learner(predict_step=generate), DataLoader(rows, 2))
    assert torch.equal(predicted, expected)


@some_layouts
def test_init_loads_each_workers_part_of_a_pretrained_model(trainer, layout, tmp_path):
    torch.manual_seed(0)
    lm.build("qwen3").save_pretrained(tmp_path / "pretrained")
    learner = lm.learner("qwen3", init=tmp_path / "pretrained")
    result = trainer(**layout).fit(learner, lm.loader())
    helpers.assert_close(result.model, lm.plain_loop("qwen3", lm.loader()), 2e-5)


@some_layouts
def test_init_function_fills_whole_parameters(trainer, layout):
    def fill(model):
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_((torch.arange(parameter.numel()) + number).sin().view_as(parameter) / 4)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    learner = lm.learner(init=fill)
    result, expected = (trainer(**s).fit(learner, lm.loader()) for s in (layout, {}))
    helpers.assert_close(result.model, expected.model, 2e-5)


@every_layout
def test_hooks_see_the_whole_model_also_on_one_rank(trainer, layout):
    class Inspect(rt.Callback):
        def on_step_end(self, context):
            weight = context.model.model.layers[0].mlp.down_proj.weight
            weight.data.clamp_(-0.3, 0.3)
            if context.rank == context.world_size - 1:
                ids = torch.arange(1, 6)[None]
                with torch.no_grad(), context.averaged():
                    context.log("logits", context.model(ids).logits.sum())
                context.log("slope", weight.grad.abs().sum())

    def fit(**settings):
        return trainer(**settings, callbacks=[Inspect()]).fit(lm.learner(ema=0.5), lm.loader())

    result, expected = fit(**layout), fit()
    helpers.assert_close(result.model, expected.model, 2e-5)
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-4)


def with_backward_hook():
    model = lm.build("llama")
    model.lm_head.register_full_backward_hook(lambda _, inputs, __: (inputs[0].clamp(-1, 1),))
    return model


def with_parameter_hook():
    model = lm.build("llama")
    model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return model


@some_layouts
@pytest.mark.parametrize("model", [with_backward_hook, with_parameter_hook])
def test_hook_that_would_see_a_part_of_a_gradient_is_refused(trainer, layout, model):
    with pytest.raises(rt.ConfigError, match=r"backward hook on (lm_head|model.norm.weight)"):
        trainer(**layout).fit(lm.learner(model), lm.loader())


@some_layouts
def test_frozen_teacher_gives_the_one_worker_result(trainer, layout):
    def distill(model, batch):
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        target = rt.context().frozen["teacher"](**inputs).logits
        is_real = batch["attention_mask"]
        return (model(**inputs).logits - target)[is_real].square().mean()

    learner = lm.learner(step=distill, frozen={"teacher": partial(lm.build, "mistral")})
    result, expected = (trainer(**s).fit(learner, lm.loader()) for s in (layout, {}))
    helpers.assert_close(result.model, expected.model, 2e-5)


@some_layouts
def test_shards_are_assigned_to_sets_of_peers(trainer, layout):
    data_ranks = 4 // layout["context_parallel"] // layout["tensor_parallel"].size

    def shard(shard):
        assert shard.world_size == data_ranks
        return lm.loader(samples=4 + 3 * shard.rank, seed=shard.rank)

    result = trainer(**layout).fit(lm.learner(), rt.Shards(shard))
    expected = trainer(workers=data_ranks).fit(lm.learner(), rt.Shards(shard))
    helpers.assert_close(result.model, expected.model, 2e-5)


@pytest.mark.parametrize(
    "layout", [LAYOUTS["context"], LAYOUTS["tensor"]], ids=["context", "tensor"]
)
def test_dropout_survives_checkpointing_and_a_resume(trainer, layout):
    model = partial(lm.build, "llama", attention_dropout=0.3)
    expected = trainer(**layout).fit(lm.learner(model), lm.loader())
    for steps in (1, 3):
        runner = trainer(**layout, name="resumed", max_steps=steps)
        result = runner.fit(lm.learner(model, grad_checkpointing=True), lm.loader())
    helpers.assert_same_bits(result.model, expected.model)
