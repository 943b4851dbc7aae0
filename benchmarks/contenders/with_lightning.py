"""Trains with Lightning and MLflow under torchrun, with default checkpoints and logging.

The contender `raytrainer-lightning` trains the same module with raytrainer and its defaults.
"""

import harness
import lightning
import torch.distributed as dist
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.strategies import DDPStrategy
from models import loss_of
from workloads import Run, Stopwatch

from contenders.with_pytorch import TUNED_DDP

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class TimedModule(lightning.LightningModule):
    """Wraps a model for Lightning, and ticks a stopwatch after each step.

    `make_stopwatch` is called just before the first step.
    """

    def __init__(self, model, make_optimizer, make_stopwatch):
        super().__init__()
        self.model, self._make_optimizer, self._make_stopwatch = (
            model,
            make_optimizer,
            make_stopwatch,
        )

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        if self.logger:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self._make_optimizer(self.model)

    def on_train_start(self):
        self._stopwatch = self._make_stopwatch()

    def on_train_batch_end(self, *_):
        self._stopwatch.tick()


def train(run):
    """Train with Lightning in a Gloo process group. `run` has the fields of a `Run`."""
    if run["contender"] == "raytrainer-lightning":
        _fit_with_raytrainer(Run(**run))
        return
    dist.init_process_group("gloo")
    _fit(Run(**run))
    dist.destroy_process_group()


def _fit_with_raytrainer(run):
    """Fit the same module with raytrainer, which Lightning's own runs do not import."""
    import raytrainer as rt

    model = run.model()
    module = TimedModule(model, run.optimizer, lambda: Stopwatch(run, model, rt.context().rank))
    settings = {"workers": harness.WORKERS, "threads": 1, "progress": "plain"}
    rt.Trainer(max_steps=run.total_steps, **settings).fit(module, run.loader())


def _fit(run):
    """Build the Lightning trainer with the tuned DDP options, and fit the run's model."""
    model = run.model()
    # Only rank 0 logs. If both ranks opened the database, their migrations would collide.
    uri = "http://127.0.0.1:9" if dist.get_rank() else f"sqlite:///{harness.folder()}/mlflow.db"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=DDPStrategy(**TUNED_DDP),
        logger=MLFlowLogger(tracking_uri=uri),
        max_steps=run.total_steps,
        use_distributed_sampler=False,
        **QUIET,
    )
    loader = run.loader(dist.get_rank(), dist.get_world_size())
    trainer.fit(
        TimedModule(model, run.optimizer, lambda: Stopwatch(run, model, dist.get_rank())), loader
    )
