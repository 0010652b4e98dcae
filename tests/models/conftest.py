import keras
import pytest

from examples.ratings import load_ratings


@pytest.fixture(scope="session")
def ratings():
    return load_ratings()


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
