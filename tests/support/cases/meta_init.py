"""A pretrained model, and a run that loads it with `Learner.init`."""

import block_models
import helpers
import torch
from block_models import Net


def pretrained():
    """Return a model with the same weights each time."""
    torch.manual_seed(7)
    return Net()


def meta_model():
    """Build the model, and assert that it is on the meta device."""
    model = Net()
    assert all(parameter.is_meta for parameter in model.parameters())
    return model


def assert_resume_needs_no_init_file(trainer, file, workers, strategy):
    """Predict and train from `file`, delete it, and resume to the weights of the plain loop."""
    learner, data = block_models.learner(model=meta_model, init=file), helpers.loader()
    settings = {"name": "r", "workers": workers, "strategy": strategy}
    preds = trainer(**settings).predict(learner, data)
    torch.testing.assert_close(preds, pretrained()(data.dataset.tensors[0]))
    trainer(epochs=1, **settings).fit(learner, data)
    file.unlink()
    result = trainer(epochs=2, **settings).fit(learner, data)
    helpers.assert_close(
        result.model, block_models.plain_loop(data, model=pretrained, epochs=2), 2e-5
    )
    assert result.model.shift.tolist() == [0, 1]
