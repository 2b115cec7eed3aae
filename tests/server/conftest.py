import pytest

from tests.support.served import served


@pytest.fixture(scope="package")
def renderer(probe_folder):
    with served(probe_folder, "--render-only", without_torch=True) as running:
        yield running
