"""These tests commit thousands of files, and none of them cuts the power."""

import pytest


@pytest.fixture(autouse=True)
def _quickly(no_waiting_for_the_disk):
    pass
