"""transformers, imported without its notice that PyTorch is missing: cbjax does not need it."""

import logging

logging.getLogger("transformers").addFilter(
    lambda record: "PyTorch was not found" not in record.getMessage()
)

from transformers import AutoConfig, AutoTokenizer  # noqa: E402

__all__ = ["AutoConfig", "AutoTokenizer"]
