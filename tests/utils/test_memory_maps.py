"""A process that nears Linux's limit on memory maps raises, where XLA would abort it."""

from unittest import mock

import pytest

from cbjax.utils import memory_maps
from tests.verdicts import unshared

pytestmark = pytest.mark.skipif(not memory_maps.LIMIT.exists(), reason="only Linux has the limit")


def test_the_error_names_close_and_comes_before_a_compile(llama, tmp_path):
    limit = tmp_path / "max_map_count"
    limit.write_text(str(memory_maps.MAPS.read_text().count("\n") + 1000))
    with (
        llama.engine() as engine,
        unshared(),
        mock.patch.object(memory_maps, "LIMIT", limit),
        mock.patch("jax.clear_caches") as clear_caches,  # It would slow the other tests.
    ):
        for start in llama.engine, lambda: engine.generate([[5]], max_new_tokens=1):
            with pytest.raises(RuntimeError, match=r"memory maps; close\(\) the engines"):
                start()
    assert clear_caches.called
