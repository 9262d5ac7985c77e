"""Threat models, attacks and the bank. A model is only a function here."""
