"""Who may call: the API key, and the sites whose pages may open a socket or change voices."""

from __future__ import annotations

import secrets

from starlette.requests import HTTPConnection

from cosyexport.serving.protocol import ApiError
from cosyexport.serving.state import State

KEY_SUBPROTOCOL = "bearer"  # a browser cannot give a socket headers, so it offers the subprotocols ["bearer", KEY]


async def check_key(connection: HTTPConnection) -> None:
    if (key := State.of(connection).settings.api_key) is None:
        return
    scheme, _, given = connection.headers.get("authorization", "").partition(" ")
    if len(offered := connection.scope.get("subprotocols", ())) == 2 and offered[0] == KEY_SUBPROTOCOL:
        scheme, given = offered
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
        raise ApiError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def check_origin(connection: HTTPConnection) -> None:
    """Browsers let any page open a socket or post a form, and only say which site it came from."""
    headers = connection.headers
    if (origin := headers.get("origin")) is None or {"*", origin} & set(State.of(connection).settings.cors_origin):
        return
    # The second test is for a proxy that has replaced the Host header.
    if origin.partition("://")[2] != headers.get("host") and headers.get("sec-fetch-site") != "same-origin":
        raise ApiError(403, f"Pages of {origin!r:.200} may not do this. Start the server with --cors-origin for it.")
