"""From the peers' marks and five marks by staff to a mark for each student."""

import numpy as np

import jaxrank
from jaxrank.assignment import pieces_to_mark
from jaxrank.simulation import Marking

# Simulated peers who mark 10 points too high. For a real class, use jaxrank.read("scores.csv").
simulated = jaxrank.simulate(
    60, jaxrank.BayesRank(prior_sd=1.5), marking=Marking(offset=55, bias_mean=10)
)
peer_marks = simulated.data

staff_items = pieces_to_mark(jaxrank.fit(peer_marks), 5)
staff_marks = jaxrank.Scores(staff_items, np.round(simulated.mark[staff_items]), ["staff"] * 5)

fit = jaxrank.fit([peer_marks, staff_marks], staff=["staff"], mark_range=(0, 100))
print(fit.to_pandas()[["item", "rank", "mark", "mark_low", "mark_high"]].round(1).head())
print(*fit.notes, sep="\n")
