"""The loss of the global batch, combined from the losses of its microbatches.

`tracer` records how the user's step function computes its loss from reductions such as sums and
means. A probe, which runs that function on a few samples and on parts of them, lets
`formula_fitting` find a `LossFormula`: a rule for combining each reduction over microbatches.
`batch_loss` applies that formula in training, and `plan` holds the cheapest method that gives the
right gradient. If no formula fits, the step function runs on the whole batch, and `model_calls`
splits only its calls of the model.

This package holds the calculations, and `train` runs them in each training step.
"""
