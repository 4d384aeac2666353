"""Everything that the blocking and async clients share. Nothing here does I/O.

Each exchange with a server is a *plan*: a generator that yields the `steps` it wants done and is
sent their results. A link (`_link.py`, `_async_link.py`) does them, and knows nothing else.
"""
