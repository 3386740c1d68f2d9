"""Expectation propagation (EP) for BayesRank, as a pure function of arrays."""

from jaxrank.inference.ep.loop import expectation_propagation
from jaxrank.inference.ep.state import Posterior, Prior, State, initial_state

__all__ = ["Posterior", "Prior", "State", "expectation_propagation", "initial_state"]
