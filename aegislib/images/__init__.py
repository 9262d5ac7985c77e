"""Attacks on image classifiers, and the digit networks: their training, thresholds and certificates."""
