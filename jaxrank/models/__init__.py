"""The built-in models, one per module."""

from jaxrank.models.base import Model
from jaxrank.models.baselines import Median, RankAverage
from jaxrank.models.bayesrank import BayesRank
from jaxrank.models.btl import BTL
from jaxrank.models.mallows import Mallows
from jaxrank.models.plackett_luce import PlackettLuce
from jaxrank.models.rbtl import RBTL
from jaxrank.models.score_mallows import ScoreMallows

MODELS: dict[str, type[Model]] = {
    model.name: model
    for model in (BayesRank, BTL, RBTL, PlackettLuce, Mallows, ScoreMallows, RankAverage, Median)
}

__all__ = [
    "BTL",
    "MODELS",
    "RBTL",
    "BayesRank",
    "Mallows",
    "Median",
    "Model",
    "PlackettLuce",
    "RankAverage",
    "ScoreMallows",
]
