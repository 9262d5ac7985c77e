"""Base detectors, their training, and the decision layers on top of them."""
