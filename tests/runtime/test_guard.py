import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from fedloom.runtime.guard import Guard
from fedloom.runtime.keys import authorization

ORIGIN = "http://127.0.0.1:4200"
SOCKET = "ws://127.0.0.1:4200/events"
OWNER = {"Authorization": authorization("fedloom:secret")}
PAGE = {"Accept": "text/html", "Sec-Fetch-Dest": "document"}
FOREIGN = [
    {"Origin": "http://elsewhere.test"},
    {"Origin": "http://127.0.0.1:4201"},
    {"Origin": "null"},
    {"Host": "elsewhere.test:4200"},
    {"Host": "127.0.0.1.elsewhere.test:4200", "Origin": "http://127.0.0.1.elsewhere.test:4200"},
    {"Sec-Fetch-Site": "same-site"},
    {"Sec-Fetch-Site": "cross-site", "Accept": "text/html", "Sec-Fetch-Dest": "iframe"},
]


@pytest.fixture
def client():
    async def greet(socket):
        await socket.accept()
        await socket.send_text("inside")

    routes = [
        WebSocketRoute("/events", greet),
        Route("/{path:path}", lambda _: PlainTextResponse("inside"), methods=["GET", "POST"]),
    ]
    guard = Guard(Starlette(routes=routes), "http://fedloom:secret@127.0.0.1:4200")
    with TestClient(guard, ORIGIN, follow_redirects=False) as client:
        yield client


@pytest.mark.parametrize(
    "more", [{}, {"Origin": ORIGIN, "Sec-Fetch-Site": "same-origin"}, {"Host": "localhost:14200"}], ids=str
)
def test_the_owner_gets_in_also_through_a_forwarded_port(client, more):
    assert client.post("/api", headers=OWNER | more).text == "inside"
    with client.websocket_connect(SOCKET, headers=OWNER | more) as socket:
        assert socket.receive_text() == "inside"


@pytest.mark.parametrize("query", ["", "?token=", "?token=secre", "?token=%C3%A9"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": authorization("fedloom:")}, {"Cookie": "token=secret"}])
def test_nobody_gets_in_without_the_key(client, query, headers):
    assert client.post(f"/api{query}", headers=headers).status_code == 401
    assert client.get(f"/{query}", headers=headers | PAGE).status_code == 403
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(SOCKET + query, headers=dict(headers)):
        pass


@pytest.mark.parametrize("foreign", FOREIGN, ids=str)
def test_a_foreign_page_is_refused_although_the_browser_adds_the_key(client, foreign):
    for method in ("GET", "POST"):
        assert client.request(method, "/api", headers=OWNER | foreign).status_code == 403
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(SOCKET, headers=OWNER | foreign):
        pass


def test_a_foreign_page_may_link_to_ours_but_not_submit_a_form(client):
    headers = OWNER | PAGE | {"Sec-Fetch-Site": "cross-site"}
    assert client.get("/runs", headers=headers).text == "inside"
    assert client.post("/runs", headers=headers).status_code == 403


def test_a_link_logs_a_browser_in_and_leaves_no_cookie_and_no_key_in_the_address(client):
    login = client.get("/a%20b?tab=1&token=secret", headers=PAGE).headers["Location"]
    assert login.startswith("http://fedloom:secret@127.0.0.1:4200/")
    assert client.get(login.replace("fedloom:secret@", ""), headers=PAGE).headers["WWW-Authenticate"]
    assert client.get(login, headers=PAGE).headers["Location"] == f"{ORIGIN}/a%20b?tab=1"
    assert not client.cookies


@pytest.mark.parametrize("target", ["@elsewhere.test", "//elsewhere.test", ".elsewhere.test", "http://elsewhere.test"])
def test_a_login_never_leads_to_another_host(client, target):
    answer = client.get("/fedloom-login", params={"next": target}, headers=OWNER | PAGE)
    assert answer.headers["Location"].startswith(f"{ORIGIN}/")
