"""Times FlashInfer's paged decode kernel."""

import flashinfer
import torch
from triton.testing import do_bench_cudagraph

from cbjax.utils.units import MIB
from cbjax_kernels import AttentionSpec


class Decode:
    """The timer of FlashInfer's decode kernel, for one kind of attention."""

    def __init__(self, spec: AttentionSpec, dtype: str, page_size: int) -> None:
        self._spec, self._dtype, self._page_size = spec, getattr(torch, dtype), page_size
        self._workspace = torch.zeros(512 * MIB, dtype=torch.uint8, device="cuda")

    def run(self, lengths: list[int]) -> float:
        """The median seconds, over shuffled pages. As ours, it runs back to back in a graph."""
        spec, size, heads = self._spec, self._page_size, self._spec.kv_heads * self._spec.group
        pages = torch.tensor([0, *(-(-length // size) for length in lengths)])
        count, last_pages = int(pages.sum()), (torch.tensor(lengths) - 1) % size + 1
        table = (
            x.to("cuda", torch.int32) for x in (pages.cumsum(0), torch.randperm(count), last_pages)
        )
        kernel = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, use_tensor_cores=True, backend="fa2"
        )
        kernel.plan(*table, heads, spec.kv_heads, spec.head_dim, size, q_data_type=self._dtype)
        q, pool = (
            torch.randn(*shape, spec.head_dim, dtype=self._dtype, device="cuda")
            for shape in ((len(lengths), heads), (count, 2, size, spec.kv_heads))
        )
        return do_bench_cudagraph(lambda: kernel.run(q, pool), return_mode="median") / 1e3
