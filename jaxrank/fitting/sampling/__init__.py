"""The host loops that `fit` runs for the samplers, by the type of the method."""

from collections.abc import Callable

from jaxrank.fitting.job import FitJob
from jaxrank.fitting.sampling.gibbs import run_gibbs
from jaxrank.fitting.sampling.nuts import run_nuts
from jaxrank.fitting.sampling.run_state import SamplingResult
from jaxrank.inference.gibbs.method import Gibbs
from jaxrank.inference.nuts import NUTS

SAMPLING_LOOPS: dict[type, Callable[[FitJob], SamplingResult]] = {Gibbs: run_gibbs, NUTS: run_nuts}
