"""The pages at / and /docs, and their files. They hold no data, so they need no token."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse, Response

from recordfeed_engine.core.errors import NotFound, quoted

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    path.name: path
    for path in (Path(__file__).parent.parent / "static").iterdir()
    if path.suffix in _MEDIA_TYPES
}
# With Trusted Types and no policy, the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await static_file("index.html")


@router.get("/docs")
async def reference() -> Response:
    return await static_file("reference.html")


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise NotFound(f"the page has no file {quoted(name)}")
    return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
