"""Validated judgements and their labels."""

from jaxrank.data.comparisons import Comparisons
from jaxrank.data.judgements import Judgements
from jaxrank.data.pool import Pool
from jaxrank.data.rankings import Rankings
from jaxrank.data.scores import Scores
from jaxrank.errors import DataError

__all__ = ["Comparisons", "DataError", "Judgements", "Pool", "Rankings", "Scores"]
