from contextlib import ExitStack

import pytest

import recordfeed
from tests.support.awaited import Awaited


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """Makes a client of each kind in turn."""
    with ExitStack() as stack:

        def awaited(*args, **kwargs):
            return stack.enter_context(Awaited(*args, **kwargs))

        yield recordfeed.Client if request.param == "blocking" else awaited
