"""Tests that logged values, metric objects and collected outputs are those of one process."""

import math

import fault_injection
import helpers
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning_oracle import CLASSES, Classifier, classes
from test_training import compare

import raytrainer as rt

TASK = {"task": "multiclass", "num_classes": CLASSES}


class Options(Classifier):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        masked = F.cross_entropy(logits, batch[1], ignore_index=0)
        loss = masked + 0.01 * logits.square().sum()
        is_right = logits.argmax(1) == batch[1]
        self.log_dict({"loss": loss, "train/masked": masked}, on_epoch=True, prog_bar=True)
        self.log("accuracy", is_right.float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        self.log("right", is_right.sum().float(), on_epoch=True, reduce_fx="sum")
        self.log("sum_of_means", logits.mean(), on_step=False, on_epoch=True, reduce_fx=torch.sum)
        self.log("mean_of_maxima", logits.max(), on_epoch=True)
        self.log("smallest", logits.min(), on_step=False, on_epoch=True, reduce_fx="min")
        self.log(
            "by_count", masked, on_step=False, on_epoch=True, batch_size=int((batch[1] != 0).sum())
        )
        self.log("by_batch", masked, on_step=False, on_epoch=True, batch_size=1)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/root", self.loss(batch).sqrt())
        self.log("val/worst", self.loss(batch), reduce_fx="max")
        self.log("val/by_batch", self.loss(batch), batch_size=1)


class NonlinearValues(Classifier):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1], weight=torch.arange(1.0, CLASSES + 1))
        values = {
            "perplexity": loss.exp(),
            "host_perplexity": math.exp(loss.item()),
            "power_of_two": 2**loss,
            "root": loss.sqrt(),
            "other_perplexity": F.cross_entropy(3 * logits, batch[1]).exp(),
            "rmse": F.mse_loss(logits[:, 0], batch[0][:, 0]).sqrt(),
            "norm": logits.norm(),
        }
        self.log_dict(values, on_epoch=True)
        return loss


class Metrics(Classifier):
    def __init__(self):
        super().__init__()
        self.f1, self.returned = (
            tm.F1Score(**TASK, average="macro"),
            tm.F1Score(**TASK, average="macro"),
        )
        self.auroc, self.pearson, self.best = tm.AUROC(**TASK), tm.PearsonCorrCoef(), tm.MaxMetric()
        scores = [tm.Precision(**TASK, average="macro"), tm.Recall(**TASK, average="macro")]
        self.scores = tm.MetricCollection(scores, prefix="val_")
        self.unregistered = {"mean": tm.MeanMetric()}

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.f1(logits, batch[1])
        self.log("f1", self.f1, on_epoch=True)
        self.log("returned", self.returned(logits, batch[1]), on_epoch=True)
        self.auroc.update(logits.softmax(1), batch[1])
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        return F.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        self.log_dict({"auroc": self.auroc.compute(), "pearson": self.pearson.compute()})
        self.auroc.reset()

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])
        self.unregistered["mean"].update(self(batch[0]))
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.best(self.scores.compute()["val_MulticlassRecall"])
        self.log_dict({"best": self.best.compute(), "mean": self.unregistered["mean"].compute()})


class Lists(Classifier):
    def __init__(self):
        super().__init__()
        self.outputs, self.labels, self.by_name, self.scores = [], [], {"valid": []}, []

    def training_step(self, batch, batch_idx):
        self.logits = self(batch[0])  # It is set in every step, and read only there.
        loss = F.cross_entropy(self.logits, batch[1])
        item = {"loss": loss, "rows": self.logits, "count": len(batch[1]), "unused": loss.exp()}
        self.outputs.append(item)
        self.labels.extend(batch[1].tolist())
        return loss

    def on_train_epoch_end(self):
        rows = torch.cat([item["rows"] for item in self.outputs])
        self.log("epoch_loss", F.cross_entropy(rows, torch.tensor(self.labels)))
        self.log("mean_of_means", torch.stack([item["loss"] for item in self.outputs]).mean())
        self.log("last_count", float(self.outputs[-1]["count"]))
        self.outputs.clear()
        self.labels = []

    def validation_step(self, batch, batch_idx):
        self.by_name["valid"].append((self(batch[0]).std().item(), batch[1].numpy()))

    def on_validation_epoch_end(self):
        items = self.by_name["valid"]
        self.scores.append(sum(n * std * labels.sum() for n, (std, labels) in enumerate(items)))
        self.log("all_scores", float(sum(self.scores)))
        items.clear()


@pytest.mark.parametrize("module", [Options, NonlinearValues, Metrics, Lists])
@pytest.mark.parametrize(("workers", "fields"), [(0, {}), (3, {}), (2, {"micro_batch_size": 3})])
def test_values_are_lightnings(trainer, module, workers, fields):
    compare(trainer, module(), workers=workers, fields=fields)


@pytest.mark.parametrize("module", [Options, Metrics, Lists])
def test_a_resume_and_a_lost_worker_change_no_value(trainer, module, tmp_path):
    data = classes(), classes(13, 4, seed=1)
    trainer(name="run", workers=2, epochs=3, callbacks=[helpers.stop_at(2)]).fit(module(), *data)
    kills = [
        fault_injection.Strike(tmp_path / hook, fault_injection.kill, hook, step=step, rank=rank)
        for hook, step, rank in [("on_step_end", 4, 0), ("on_validation_end", 6, 1)]
    ]
    result, expected = compare(trainer, module(), name="run", callbacks=kills)
    assert len(list(tmp_path.glob("on_*"))) == 2
    if module is Lists:
        assert result.model.scores == pytest.approx(expected.module.scores)


def test_a_loss_that_relates_samples_keeps_its_logged_values(trainer):
    class Module(Metrics):
        def training_step(self, batch, batch_idx):
            rows = self(batch[0])
            self.log("spread", rows.std(), on_epoch=True)
            self.auroc.update(rows.softmax(1), batch[1])
            self.pearson.update(rows[:, 0], batch[0][:, 0])
            return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))

    compare(trainer, Module())


@pytest.mark.parametrize("use", ["metric", "list", "term", "manual"])
def test_a_perplexity_is_the_whole_batchs_wherever_it_goes(trainer, use):
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.mean, self.values = tm.MeanMetric(), []
            self.automatic_optimization = use != "manual"

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1], weight=torch.arange(1.0, CLASSES + 1))
            if use == "metric":
                self.mean.update(loss.exp())
                self.log("perplexity", self.mean, on_step=False, on_epoch=True)
            elif use == "list":
                self.values.append(loss.detach().exp())
            elif use == "term":
                self.log_dict({"entropy": loss, "perplexity": loss.exp()})
                loss = loss + 0.1 * logits.square().mean()
            else:
                self.log("perplexity", loss.exp())
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def on_train_epoch_end(self):
            if self.values:
                self.log("perplexity", torch.stack(self.values).mean())

    compare(trainer, Module())


def test_a_value_that_does_not_follow_from_its_parts_is_named(trainer, caplog):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("middle", self(batch[0]).median())
            return super().training_step(batch, batch_idx)

    trainer(workers=0).fit(rt.from_lightning(Module(), micro_batch_size=3), classes())
    assert caplog.text.count("It is averaged over the parts") == caplog.text.count("'middle'") == 1


def test_the_logger_takes_pictures_texts_and_numbers(trainer):
    class Module(Classifier):
        def on_train_epoch_end(self):
            writer = self.logger.experiment
            writer.add_image("weights", self.net[0].weight, self.current_epoch, dataformats="HW")
            writer.add_histogram("biases", self.net[0].bias)
            writer.add_text("remark", "fine")
            self.logger.log_metrics({"answer": 42})
            assert not hasattr(writer, "add_embedding")

    events = helpers.Events()
    assert trainer(loggers=[events]).fit(Module(), classes()).metrics["train/answer"] == 42
    assert {"weights", "biases", "remark"} <= {getattr(event, "name", None) for event in events}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_scripts_module_keeps_its_lists_and_metrics_between_calls(trainer, workers):
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.seen = tm.SumMetric()

        def on_validation_epoch_start(self):
            self.labels = []

        def validation_step(self, batch, batch_idx):
            self.seen.update(len(batch[1]))
            self.labels.append(batch[1])

    module = Module()
    trainer(workers=workers).fit(module, classes(), classes(13, 4))
    assert module.seen.compute() == 13
    trainer(workers=workers).evaluate(module, {"valid": classes(9, 4)})
    assert module.seen.compute() == 22
    assert torch.equal(torch.cat(module.labels), classes(9, 4).dataset.tensors[1])


@pytest.mark.parametrize("width", [1, 100_000])
def test_trial_steps_leave_nothing_in_a_metric_that_is_updated_in_place(trainer, width):
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.error = tm.MeanSquaredError(num_outputs=width)

        def training_step(self, batch, batch_idx):
            self.error.update(*(batch[0][:, :2, None].expand(-1, -1, width).unbind(1)))
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("error", self.error.compute().mean())

    compare(trainer, Module(), epochs=1)
