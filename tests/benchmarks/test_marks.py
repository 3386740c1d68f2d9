"""Several criteria on real marks."""

import pytest

from benchmarks.marks import measure_criteria


@pytest.mark.slow
def test_joint_total_is_closer_to_the_tutors_than_the_peer_mean(real_data):
    rmse = {row["criterion"]: row for row in measure_criteria(real_data)}
    assert len(rmse) == 6
    assert rmse["total"]["joint fit"] < rmse["total"]["peer mean"]
