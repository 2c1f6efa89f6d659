"""`./dev deploy` runs these. They need root, the wheel in build/dist, and toolchain/conda/deploy.txt."""

import shutil

import pytest
from images import Image, Store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    try:
        yield Store(folder)
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def image(store):
    return Image(store)
