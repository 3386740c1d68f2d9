"""Judgements that accompany a fit, screened as the fit's own were."""

from dataclasses import replace

import numpy as np

from jaxrank.data import Pool
from jaxrank.data.authors import Authors
from jaxrank.data.checks import Column
from jaxrank.data.labels import convert_labels, find_indices
from jaxrank.data.pool import Screening
from jaxrank.data.screening import screen_judgements
from jaxrank.fitting.job import Data
from jaxrank.results.fit import Fit


def screen_like_fit(fitted: Fit, data: Data, authors: Authors | None = None) -> Pool:
    """Screen `data` with the authors and the staff of `fitted`. A loaded fit has neither."""
    known = (fitted.data and fitted.data.screening) or Screening(None, ())
    pool = screen_judgements(data, known.authors if authors is None else authors)
    return pool.with_staff(known.staff)


def drop_staff_marks(pool: Pool, staff: Column | str | int | None = None) -> Pool:
    """Return a screened pool without the marks of `staff`, by default the staff of its fit."""
    if staff is None and pool.screening is not None:
        staff = pool.screening.staff
    if staff is None or (marks := pool.scores) is None or marks.grader is None:
        return pool
    labels = convert_labels([staff] if np.isscalar(staff) else staff, "staff")  # type: ignore[arg-type]
    is_peer = ~np.isin(marks.grader, find_indices(pool.graders, labels))
    return replace(pool, scores=marks.take(is_peer) if is_peer.any() else None)
