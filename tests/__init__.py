"""Imported before numpy and torch, which read their number of threads once."""

import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from more, and each worker has one core.
pytest.register_assert_rewrite("tests.helpers")
