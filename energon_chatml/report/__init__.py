"""`check` and `preview`: what a dataset holds, read by the same code as in training."""
