"""transformers, imported on first use: it takes seconds, and more where PyTorch is installed."""

import functools
import logging
from typing import Any


@functools.cache
def import_transformers() -> Any:
    # It announces that PyTorch is missing, which cbjax does not need.
    logging.getLogger("transformers").addFilter(
        lambda record: "PyTorch was not found" not in record.getMessage()
    )
    import transformers

    return transformers
