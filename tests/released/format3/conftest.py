import shutil

import pytest

from tests.released.format3 import data


@pytest.fixture(scope="session")
def released_store(tmp_path_factory):
    root = tmp_path_factory.mktemp("format3")
    yield data.Store(root)
    shutil.rmtree(root)
