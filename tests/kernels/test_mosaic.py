"""Every case of every Mosaic GPU kernel, run as the PTX that each architecture would get."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

from cbjax_kernels import Rows, Signals
from cbjax_kernels.attention.mosaic import MosaicAttention
from cbjax_kernels.attention.selfcheck import AttentionCase
from cbjax_kernels.cards import ARCHITECTURES
from cbjax_kernels.comparison import TOLERANCE
from cbjax_kernels.experts.mosaic import MosaicExperts
from cbjax_kernels.experts.selfcheck import ExpertCase
from cbjax_kernels.matmuls.mosaic import MosaicMatmul
from cbjax_kernels.matmuls.selfcheck import MatmulCase
from cbjax_kernels.recurrence.mosaic import MosaicRecurrence
from tests.kernels.cards import FAMILIES, interpreted, simulated, small_card
from tests.kernels.cases import ATTENTION, EXPERTS, MATMULS, RECURRENCE, attention, check

pytestmark = pytest.mark.slow

CASES = {
    **ATTENTION,
    **{f"experts-{name}": case for name, case in EXPERTS.items()},
    **{f"matmul-{name}": case for name, case in MATMULS.items()},
    **{f"recurrence-{name}": case for name, case in RECURRENCE.items()},
}


def backend_for(case, card):
    if isinstance(case, AttentionCase):
        return MosaicAttention(card, case.fp8)
    backends = {ExpertCase: MosaicExperts, MatmulCase: MosaicMatmul}
    return backends.get(type(case), MosaicRecurrence)(card)


def on_each_architecture(*names):
    """CI takes each name once in each family, whose architectures and jax versions take turns."""
    runs = []
    for number, name in enumerate(names):
        for family in FAMILIES:
            rounds, turn = divmod(number, len(family))
            for architecture in family:
                marks = [pytest.mark.oldest_jax] if rounds % 2 else []
                if architecture != family[turn]:
                    marks.append(pytest.mark.whole_matrix)
                runs.append(pytest.param(architecture, name, marks=marks))
    return pytest.mark.parametrize(("architecture", "name"), runs)


def most_spills(case, kernel):
    """In bytes of spill stores. The sums of 64 queries by 192 or more fill the registers."""
    return 512 if kernel == "ragged_kernel" and case.spec.head_dim >= 192 else 16


@pytest.mark.simulates
@on_each_architecture(*CASES)
def test_it_is_right_and_fits_the_cards_registers(architecture, name):
    case = CASES[name]
    with simulated(architecture) as simulation:
        check(case, backend_for(case, small_card(architecture)))
    assert simulation.launches
    if architecture == "sm_120" and jax.__version_info__ < (0, 12, 1):
        return  # Each TMA load is a call there, which takes registers, so engines refuse this pair.
    for kernel, size in simulation.spills.items():
        assert size <= most_spills(case, kernel), kernel
    if "decode_kernel" in simulation.registers:
        check_decode_grid_is_resident(architecture, case, simulation)


def check_decode_grid_is_resident(architecture, case, simulation):
    """The thread blocks that the grid plans for a multiprocessor fit its registers together."""
    tiling = backend_for(case, ARCHITECTURES[architecture])._decode_tiling(case.spec, case.width)
    allocated = math.ceil(simulation.registers["decode_kernel"] / 8) * 8
    assert tiling.resident * 128 * allocated <= 2**16


@pytest.mark.simulates
@pytest.mark.parametrize(("architecture", "group"), [("sm_80", 4), ("sm_90", 8)])
def test_a_grid_that_verifies_drafts_is_resident(architecture, group):
    case = attention("decode", ((4, 70),), 1, group, width=4)
    with simulated(architecture) as simulation:
        check(case, backend_for(case, small_card(architecture)))
    check_decode_grid_is_resident(architecture, case, simulation)


@pytest.mark.simulates
@on_each_architecture("storing-decode", "mixed-fp8", "matmul-blocks-in-splits")
def test_it_is_right_on_a_whole_card_whose_warpgroups_run_in_reverse(architecture, name):
    with simulated(architecture, reverse=True):
        check(CASES[name], backend_for(CASES[name], ARCHITECTURES[architecture]))


@pytest.mark.simulates
@on_each_architecture("decode-skewed")
def test_the_merge_gives_the_same_bits_whichever_split_ends_last(architecture, name):
    case = CASES[name]
    _, _, rows, q, kv = case.inputs()
    backend = backend_for(case, ARCHITECTURES[architecture])
    results = []
    for reverse in False, True:
        with simulated(architecture, reverse=reverse):
            out = jax.jit(lambda rows, q, kv: backend.plan_decode(case.spec, rows)(q, kv))(
                rows, q, kv
            )
            results.append(np.float32(out)[rows.q_lens > 0])
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(*results)


def at_the_top(array, length):
    """Inside a program, an array of this length that ends in `array`. The rest takes no memory."""

    def fill_the_top(context, target, source):
        np.asarray(target)[-len(array) :] = np.asarray(source)

    huge = jax.ShapeDtypeStruct((length, *array.shape[1:]), array.dtype)
    return buffer_callback(fill_the_top, huge)(array)


def length_past_2_to_the_32(array):
    return 2**32 // array[0].size + 1 + len(array)


@pytest.mark.simulates
@on_each_architecture("mixed-nan-neighbour", "mixed-fp8")
def test_attention_reads_the_top_of_a_pool_past_2_to_the_32_elements(architecture, name):
    case = CASES[name]
    *inputs, kv = case.inputs()
    blocks = length_past_2_to_the_32(kv.pool)

    @jax.jit
    def error(inputs, kv):
        table = kv.table + (blocks - len(kv.pool))
        huge = kv._replace(pool=at_the_top(kv.pool, blocks), table=table)
        return case.compare(backend_for(case, small_card(architecture)), *inputs, huge)

    with simulated(architecture):
        assert error(inputs, kv) < TOLERANCE[case.dtype]


@pytest.mark.simulates
@on_each_architecture("recurrence-narrow")
def test_recurrent_states_past_2_to_the_32_elements_give_the_same_bits(architecture, name):
    spec = CASES[name].spec
    sequences, _ = CASES[name].inputs()
    signals = Signals(*(x[0, :8] for x in sequences))
    rows = Rows(*np.int32([range(8), range(8), [1] * 8, [9] * 8]))
    matrices = np.random.default_rng(0).standard_normal((1, 8, *spec.matrix_shape), np.float32)
    backend = MosaicRecurrence(ARCHITECTURES[architecture])

    def decode_in_the_last_of(layers):
        def decode(matrices):
            states = at_the_top(matrices, layers)
            results, states = backend.decode(spec, rows, signals, states, jnp.int32(layers - 1))
            return results.astype(jnp.float32), states[-1]

        return jax.device_get(jax.jit(decode)(matrices))

    with simulated(architecture):
        expected = decode_in_the_last_of(1)
        found = decode_in_the_last_of(length_past_2_to_the_32(matrices))
    assert np.isfinite(expected[0]).all()
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.interprets
@pytest.mark.parametrize(
    "name",
    [
        "decode-width-4",
        "ragged-dim-256-cap",
        "ragged-dim-512",
        "experts-gpt-oss",
        "matmul-mxfp4-float16",
    ],
)
def test_no_slice_leaves_its_buffer(name):
    with interpreted():
        check(CASES[name], backend_for(CASES[name], small_card("sm_90")))


@pytest.mark.interprets
def test_the_interpreter_sees_a_slice_that_leaves_its_buffer(monkeypatch):
    """The experts' kernel stores too many groups of rows, from beyond its staging buffer."""
    case = EXPERTS["all-to-the-same"]
    monkeypatch.setattr("cbjax_kernels.experts.mosaic.div", lambda a, b: a // b + 9 * (b == 8))
    with pytest.raises(Exception, match=r"(?i)out.of.bounds"), interpreted():
        check(case, MosaicExperts(small_card("sm_90")))
    jax._src.dispatch.runtime_tokens.clear()  # Or later callbacks would inherit the error.
