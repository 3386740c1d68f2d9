"""Simulated classes, one at a time or in sweeps."""

from jaxrank.core.generators import GENERATORS, GRADER_KINDS, Generator, Truth
from jaxrank.core.metrics import METRICS, Bias, Metric, Misclassification, TopPrecision
from jaxrank.core.misfits import Misfits
from jaxrank.core.policies import BundlePolicy, PolicyEstimate
from jaxrank.simulation.classes import SimulatedClass, simulate
from jaxrank.simulation.classroom import Classroom, Marking
from jaxrank.simulation.config import FixedDesign
from jaxrank.simulation.conversion import create_judgements
from jaxrank.simulation.estimators import Estimator
from jaxrank.simulation.sweeps import reviews_needed, sweep
from jaxrank.simulation.tables import Sweep

__all__ = [
    "GENERATORS",
    "GRADER_KINDS",
    "METRICS",
    "Bias",
    "BundlePolicy",
    "Classroom",
    "Estimator",
    "FixedDesign",
    "Generator",
    "Marking",
    "Metric",
    "Misclassification",
    "Misfits",
    "PolicyEstimate",
    "SimulatedClass",
    "Sweep",
    "TopPrecision",
    "Truth",
    "create_judgements",
    "reviews_needed",
    "simulate",
    "sweep",
]
