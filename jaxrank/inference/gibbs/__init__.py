"""The Gibbs sampler for BayesRank: `prepare` the data, `init` a chain, then `step` or `sample`."""

from jaxrank.inference.gibbs.kernel import State, init, step
from jaxrank.inference.gibbs.loop import Draw, Moments, sample
from jaxrank.inference.gibbs.posterior import Posterior, prepare

__all__ = ["Draw", "Moments", "Posterior", "State", "init", "prepare", "sample", "step"]
