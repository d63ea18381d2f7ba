"""The handlers behind the routes: speech over HTTP and WebSocket, voice uploads, and the page."""
