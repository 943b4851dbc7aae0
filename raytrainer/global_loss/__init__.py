"""The loss of the global batch, combined from the losses of its microbatches.

`tracer` records how a step computes its loss from reductions such as sums and means. A probe, which
runs the step on a few samples and on parts of them, lets `formula_fitting` find a `LossFormula`: a
rule for combining each reduction over microbatches. `batch_loss` applies that formula in a step,
and `plan` holds the cheapest method that gives the right gradient. If no formula fits,
`model_calls` splits only the model's calls, and the step runs on the whole batch.
This package holds the calculations, and `train` runs them in a step.
"""
