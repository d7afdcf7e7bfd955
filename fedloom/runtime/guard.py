"""The guard in front of our web servers, which lets in only their owner.

A request must have the server's key, as the password of HTTP's basic login, and must not come from a foreign page.
We set no cookie: a browser would send it to every port of this machine, and so to other accounts' servers too. A login
it sends only to the port that asked for it. A printed link logs the browser in by two redirects:

    /page?token=KEY  →  //fedloom:KEY@HOST/fedloom-login?next=/page  →  /page

Links that are stored, as in a report, have no key. A browser that one server does not know is sent to the other, which
may vouch for it.
"""

import hmac
import re
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import URL
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from fedloom.runtime.addresses import without_login
from fedloom.runtime.keys import TOKEN, authorization, link, login_of, servers_of_up

# At the top, since a browser sends a login unasked only below the folder in which it gave it.
_LOG_IN = "/fedloom-login"
_VOUCH = "/fedloom-vouch"
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_NO_KEY = "This server lets in only the user who started it. Open a link that the running `fedloom up` has printed."


class Guard:
    """An ASGI app that passes the owner's requests on to `app`. `address` is the server's own, with its key."""

    def __init__(self, app: ASGIApp, address: str) -> None:
        self._app = app
        self._address = address
        self._login = str(login_of(address))
        self._key = str(urlsplit(address).password)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None if scope["type"] == "lifespan" else self._own_answer(HTTPConnection(scope))
        if answer is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await answer(scope, receive, send)

    def _own_answer(self, request: HTTPConnection) -> Response | None:
        """A refusal, or a step of a browser's login. None if the request is to be passed on."""
        if _is_foreign(request):
            return PlainTextResponse("This server answers only its own pages, at 127.0.0.1 or localhost.", 403)

        host = request.headers["host"]
        has_token = _is_same(request.query_params.get(TOKEN, ""), self._key)
        is_logged_in = _is_same(request.headers.get("authorization", ""), authorization(self._login))
        if not _opens_a_page(request):
            return None if is_logged_in or has_token else _ask_for_login()
        if has_token:
            return _redirect(f"http://{self._login}@{host}{_LOG_IN}?{_coming_back(request)}")

        path = request.scope["path"]
        if path == _LOG_IN:
            return _redirect(f"http://{host}{_next(request)}") if is_logged_in else _ask_for_login()
        if is_logged_in and path != _VOUCH:
            return None
        other = self._other_server()
        if other and is_logged_in:
            return _redirect(link(other + _next(request)))
        if other and path != _VOUCH:
            return _redirect(f"{without_login(other)}{_VOUCH}?{_coming_back(request)}")
        return PlainTextResponse(_NO_KEY, 403)

    def _other_server(self) -> str | None:
        """The address, with its key, of the other web server of the `fedloom up` that has started this one."""
        servers = servers_of_up()
        if self._address not in servers:
            return None
        return next((each for each in servers if each != self._address), None)


def _is_foreign(request: HTTPConnection) -> bool:
    """Whether another origin's page has sent this request. Such a page may link to ours, and do nothing else."""
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):
        return True  # A name that its holder has pointed at this machine.
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return True
    if request.headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
        return False
    return not (_opens_a_page(request) and request.headers.get("sec-fetch-dest") == "document")


def _opens_a_page(request: HTTPConnection) -> bool:
    return request.scope.get("method") == "GET" and "text/html" in request.headers.get("accept", "")


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _coming_back(request: HTTPConnection) -> str:
    """The query that names the requested page, without its key, as the one to go on to."""
    page = URL(path=request.scope["raw_path"].decode("latin-1"), query=request.scope["query_string"].decode("latin-1"))
    return urlencode({"next": str(page.remove_query_params(TOKEN))})


def _next(request: HTTPConnection) -> str:
    """The path to go on to. It begins with a slash, so that it cannot change the host that it is joined to."""
    return "/" + request.query_params.get("next", "").lstrip("/")


def _redirect(url: str) -> Response:
    return RedirectResponse(url, 303, {"Cache-Control": "no-store"})


def _ask_for_login() -> Response:
    return PlainTextResponse(_NO_KEY, 401, {"WWW-Authenticate": 'Basic realm="fedloom"'})
