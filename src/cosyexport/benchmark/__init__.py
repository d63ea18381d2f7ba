"""Time a bundle or a server."""
