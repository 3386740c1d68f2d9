"""The array level: the pure core, its inputs and results, and the extension points."""

from jaxrank.core.pipeline import fit_arrays
from jaxrank.data import Pool
from jaxrank.data.packing import bucket, pack_marks, pack_orders, pack_pairs
from jaxrank.inference import ep, gibbs
from jaxrank.inference.ep.method import EP
from jaxrank.inference.gibbs.method import Gibbs
from jaxrank.inference.nuts import NUTS
from jaxrank.inference.optimize import Solution, solve
from jaxrank.inference.registry import METHODS
from jaxrank.inference.smooth import MAP, VI
from jaxrank.models.base import Model, Sample
from jaxrank.models.listwise import OrderModel
from jaxrank.models.pairwise import PairwiseModel
from jaxrank.models.smooth import Involved, Shared, SmoothModel
from jaxrank.numerics.reductions import ROW_AXIS
from jaxrank.protocols import InferenceMethod
from jaxrank.types import Array, Dataset, Estimate, Marks, Orders, Pairs, Summary, WarmStart

__all__ = [
    "EP",
    "MAP",
    "METHODS",
    "NUTS",
    "ROW_AXIS",
    "VI",
    "Array",
    "Dataset",
    "Estimate",
    "Gibbs",
    "InferenceMethod",
    "Involved",
    "Marks",
    "Model",
    "OrderModel",
    "Orders",
    "Pairs",
    "PairwiseModel",
    "Pool",
    "Sample",
    "Shared",
    "SmoothModel",
    "Solution",
    "Summary",
    "WarmStart",
    "bucket",
    "ep",
    "fit_arrays",
    "gibbs",
    "pack_marks",
    "pack_orders",
    "pack_pairs",
    "solve",
]
