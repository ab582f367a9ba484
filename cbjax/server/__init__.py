"""An OpenAI-compatible HTTP server. It needs the `serve` extra."""

from cbjax.server.app import create_app

__all__ = ["create_app"]
