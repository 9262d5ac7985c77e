"""Profiles, the sweep and its store, statistics, the claims ledger, and plots."""
