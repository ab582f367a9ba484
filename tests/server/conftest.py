import pytest

from tests.server.serving import serving
from tests.vocabularies import tokenizer_that_calls


@pytest.fixture(scope="package")
def shared_server(llama):
    with serving(llama.folder, tokenizer_that_calls()) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_for(pages_in_use=0, waiting_samples=0)
