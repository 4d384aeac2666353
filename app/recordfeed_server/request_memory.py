"""What one request holds: its body, what is read from that, and its response."""

from starlette.requests import HTTPConnection

from recordfeed_engine.core.errors import ResourceExhausted
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.memory import Allowance, Budget

MEMORY = "recordfeed.memory"  # its key in a request's scope
# For all requests together, beside --memory-limit: streams may leave none of that.
SPARE_BYTES = 64 * MIB


class RequestMemory(Allowance):
    """Each claim is met from the spare memory where it fits there, or else from the budget."""

    def __init__(self, budget: Budget, spare: Budget) -> None:
        self._spare = Allowance(spare, "this request")
        super().__init__(budget, "this request", remedy="send or ask for less at a time")

    def claim(self, holder: object, size: int) -> None:
        try:
            self._spare.claim(holder, size)
        except ResourceExhausted:
            super().claim(holder, size)
            self._spare.release(holder)
        else:
            super().claim(holder, 0)

    def close(self) -> None:
        self._spare.close()
        super().close()


def memory_of(connection: HTTPConnection) -> RequestMemory:
    memory: RequestMemory = connection.scope[MEMORY]
    return memory
