"""Loaders with good settings, for training and for evaluation."""
