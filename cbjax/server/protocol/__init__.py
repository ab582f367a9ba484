"""The bodies of requests, as pydantic models. A field that none of them declares is refused."""
