"""Tuning, calibrating, evaluating and running a saved detector, and its report."""
