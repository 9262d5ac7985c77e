"""Detectors of flows, each with a score, a threshold and what it can prove."""
