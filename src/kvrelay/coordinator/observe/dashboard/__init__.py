"""`/dashboard`: static files, which hold no data. The page asks for that with the viewer's key."""

from importlib import resources
from pathlib import PurePath

from aiohttp import web

from kvrelay.http.server import Handler, HttpServer

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{rule} 'none'" for rule in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def route_dashboard(server: HttpServer) -> None:
    for file in resources.files(__name__).iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            path = "/dashboard" if file.name == "index.html" else f"/dashboard/{file.name}"
            server.route("GET", path, _serving(file.read_bytes(), kind), "open")
    server.route("GET", "/dashboard/", _redirect, "open")


def _serving(body: bytes, kind: str) -> Handler:
    async def serve(http: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return serve


async def _redirect(http: web.Request) -> web.Response:
    """The page's addresses are relative, so that it works under a proxy's prefix."""
    return web.Response(status=308, headers={"Location": "../dashboard"})
