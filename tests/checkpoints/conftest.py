import pytest

from jax_ssm import models
from tests.models.families import random_model


@pytest.fixture(scope="session")
def model():
    return random_model("mamba")


@pytest.fixture
def folder(model, tmp_path):
    """Where `model` is saved."""
    models.save(model, tmp_path / "model")
    return tmp_path / "model"
