"""Finds the Q and K from before their rotation, for a kernel that rotates them itself.

The model rotates as usual. If it hands `attend` the very arrays that `rotate` returned, the kernel
gets the arrays that went into `rotate`, and XLA drops the unused rotation. If the model has done
anything more to them, the kernel gets them as they are. So an edit to a model is never skipped.
"""

from jaxtyping import Array

from cbjax.models.rotary import Phases
from cbjax_kernels import Heads, KeysOrValues, Rotation


class RecordingPhases(Phases):
    """`Phases` that remember what they have rotated, while a layer is traced."""

    def __init__(self, *fields: Array | None) -> None:
        self._rotations: list[tuple[Array, Array]] = []

    def rotate(self, x: Array) -> Array:
        rotated = super().rotate(x)
        self._rotations.append((x, rotated))
        return rotated

    def undone(self, q: Heads, k: KeysOrValues) -> tuple[Heads, KeysOrValues, Rotation | None]:
        """Returns Q and K with their rotation yet to be done, or else as they are, and None."""
        originals = {id(rotated): x for x, rotated in self._rotations}
        rotates_whole_heads = q.shape[-1] == 2 * self.cos.shape[1]
        if rotates_whole_heads and id(q) in originals and id(k) in originals:
            return originals[id(q)], originals[id(k)], (self.cos, self.sin)
        return q, k, None
