"""Assignment of items to graders."""

from jaxrank.assignment.api import assign
from jaxrank.assignment.bundles import Bundles
from jaxrank.assignment.staff import pieces_for_staff, pieces_to_mark
from jaxrank.core.policies import POLICIES, BundlePolicy, CutoffPolicy, Policy, PolicyEstimate

__all__ = [
    "POLICIES",
    "BundlePolicy",
    "Bundles",
    "CutoffPolicy",
    "Policy",
    "PolicyEstimate",
    "assign",
    "pieces_for_staff",
    "pieces_to_mark",
]
