"""Tuning, hardening, calibration, certificates and the saved policy."""
