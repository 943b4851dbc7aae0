"""Lightning with MLflow, under torchrun. It keeps its checkpoints and its logging interval."""

import harness
import lightning
import torch.distributed as dist
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.strategies import DDPStrategy
from models import loss_of
from workloads import Run, Stopwatch

from contenders.with_pytorch import TUNED_DDP

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class Module(lightning.LightningModule):
    """`make_watch` is called before the first step, and its result ticked after each."""

    def __init__(self, model, optimizer, make_watch):
        super().__init__()
        self.model, self._optimizer, self._make_watch = model, optimizer, make_watch

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        if self.logger:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self._optimizer(self.model)

    def on_train_start(self):
        self._watch = self._make_watch()

    def on_train_batch_end(self, *_):
        self._watch.tick()


def train(run):
    dist.init_process_group("gloo")
    _fit(Run(**run))
    dist.destroy_process_group()


def _fit(run):
    model = run.model()
    # Only rank 0 logs. If the other opened the file too, their migrations would collide.
    uri = "http://127.0.0.1:9" if dist.get_rank() else f"sqlite:///{harness.folder()}/mlflow.db"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=DDPStrategy(**TUNED_DDP),
        logger=MLFlowLogger(tracking_uri=uri),
        max_steps=run.total,
        use_distributed_sampler=False,
        **QUIET,
    )
    loader = run.loader(dist.get_rank(), dist.get_world_size())
    trainer.fit(
        Module(model, run.optimizer, lambda: Stopwatch(run, model, dist.get_rank())), loader
    )
