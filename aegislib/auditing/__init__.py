"""Judging a model that a user already runs, as it is deployed."""
