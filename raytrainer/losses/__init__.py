"""How the losses of a batch's microbatches combine into the loss of the whole batch."""
