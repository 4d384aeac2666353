import pytest

import recordfeed


@pytest.fixture
def connect():
    return recordfeed.Client
