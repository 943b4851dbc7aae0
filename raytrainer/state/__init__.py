"""All that must survive of a training, and its way into checkpoints."""
