"""Plumbing that knows nothing of re-identification: errors, settings, files, digests and devices."""
