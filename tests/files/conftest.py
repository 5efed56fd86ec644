import pytest

from tests import object_store


@pytest.fixture(scope="module")
def running_store():
    with object_store.serving() as store:
        yield store


@pytest.fixture
def store(running_store, monkeypatch):
    """An empty, healthy store. Passing faults are retried for 20 seconds."""
    monkeypatch.setenv("TEXTMIX_RETRY_SECONDS", "20")
    running_store.objects.clear()
    running_store.requests.clear()
    running_store.fault = lambda request: None
    return running_store
