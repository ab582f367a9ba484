"""A stored program is used again only where lowering would give the same one."""

import types
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

from cbjax.bench.shapes import shape
from cbjax.execution import lowering_cache, provenance
from cbjax.models.decoder import abstract_decoder
from cbjax.models.layers import RMSNorm


class TheirNorm(RMSNorm):
    pass


@pytest.fixture
def is_stored(tmp_path, monkeypatch):
    """Runs one program through a new cache, and tells whether that spared it a trace."""
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_enable_compilation_cache": True}
    config = types.SimpleNamespace(**settings, jax_enable_x64=0, jax_default_matmul_precision=None)
    monkeypatch.setattr(lowering_cache, "jax", mock.Mock(wraps=jax, config=config, __version__="1"))

    def run(change=lambda model: None, name="double", facts=0, size=3):
        traces, model = [], nnx.clone(abstract_decoder(shape("tiny"), "float32"))
        change(model)

        def double(unused, x):
            traces.append(x)
            return 2 * x

        arguments = np.zeros(5, np.float32), np.arange(size, dtype=np.float32)
        source = provenance.source_digest(with_mosaic=False)
        cache = lowering_cache.LoweringCache(model, jax.devices()[:1], source, facts)
        program = jax.jit(cache.stand_in(name, double, *arguments)).lower(*arguments).compile()
        np.testing.assert_array_equal(program(*arguments), 2 * arguments[1])
        assert program.memory_analysis().argument_size_in_bytes == arguments[1].nbytes
        return not traces

    run.config = config
    assert not run()
    assert run()
    return run


def test_whatever_shapes_a_program_is_in_its_key(is_stored, monkeypatch):
    assert not is_stored(name="other")
    assert not is_stored(facts=1)
    assert not is_stored(size=4)
    assert not is_stored(lambda model: setattr(model.layers[1].mlp, "activation", "gelu"))
    is_stored.config.jax_default_matmul_precision = "highest"
    assert not is_stored()
    monkeypatch.setattr(provenance, "source_digest", lambda with_mosaic: b"a fork")
    assert not is_stored()
    assert is_stored()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "norm", TheirNorm(model.config, 128, "float32")),
        lambda model: setattr(model, "logits", lambda hidden: hidden),
    ],
    ids=["module", "function"],
)
def test_a_model_with_a_users_code_is_never_stored(is_stored, change):
    assert not is_stored(change)
    assert not is_stored(change)


def test_it_is_off_with_jaxs_cache_and_while_the_code_is_edited_or_patched(is_stored, tmp_path):
    (tmp_path / "edited.py").write_text("pass")
    for change in (
        mock.patch.object(is_stored.config, "jax_enable_compilation_cache", False),
        mock.patch.object(provenance, "PACKAGES", (*provenance.PACKAGES, tmp_path)),
        mock.patch("cbjax.models.layers.normalize"),
        mock.patch("cbjax.models.layers.RMSNorm.__call__"),
        mock.patch("cbjax.execution.filters.ATTEMPTS", 3),
    ):
        with change:
            assert not is_stored()
    assert is_stored()


def test_a_file_that_was_cut_short_is_replaced(is_stored, tmp_path):
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(path.read_bytes()[:-9])
    assert not is_stored()
    assert is_stored()
