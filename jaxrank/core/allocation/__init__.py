"""The assignment algorithm. `assign` runs it on NumPy arrays, and `sweep` under `jit` and `vmap`.

It is written once, with fixed shapes, against `backend.Backend`:

1. `proposal` lists the least reviewed items, and the policy groups them into bundles.
2. `conflicts` removes forbidden and duplicate items.
3. `balancing` makes the review counts optimal.
4. `linking` connects the items.
5. `repeats` serves the graders who have seen nearly every item.
"""

from jaxrank.core.allocation.pipeline import Allocation, Request, allocate_bundles

__all__ = ["Allocation", "Request", "allocate_bundles"]
