"""Deciding the whole run from lengths, settings and a seed. This package needs numpy, and not torch."""
