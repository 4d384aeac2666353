"""The application in this process, where a test can reach its engine and set its clock."""

from contextlib import asynccontextmanager

import httpx

from recordfeed_server.application import Application
from recordfeed_server.settings import Settings


@asynccontextmanager
async def in_process(root, base_url="http://localhost", **settings):
    """A client, with the `engine` as an attribute. No lifespan runs, as with any ASGITransport."""
    app = Application(Settings(root=str(root), **settings))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url) as http:
        http.engine = app.state.engine
        try:
            yield http
        finally:
            await http.engine.__aexit__()
        assert http.engine.resources.budget.reserved == 0
