"""Marks on the cases of a parametrized test."""

import pytest


def on_gpu(*values):
    """A case that is left to the GPU suite, to keep CI short."""
    return pytest.param(*values, marks=pytest.mark.gpu)
