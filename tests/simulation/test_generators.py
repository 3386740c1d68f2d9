"""`Classroom`, fixed designs, outside graders, and generators that return other columns."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr

from jaxrank import RBTL, DataError, RankAverage, simulate, sweep
from jaxrank.arrays import Marks, Orders, Pairs
from jaxrank.core.trial import Population, sample_trial
from jaxrank.simulation import Classroom, FixedDesign, Marking, Misfits, Truth
from jaxrank.simulation.config import create_config
from jaxrank.simulation.trials import simulate_trials

STUDENT_COUNT = 2000
GRADER = np.arange(STUDENT_COUNT, dtype=np.int32).repeat(2)
BUNDLES = (GRADER[:, None] + np.int32([1, 2])) % STUDENT_COUNT  # each grader judges a pair twice


def sample_classroom(**settings):
    arguments = Classroom(**settings), Population(STUDENT_COUNT), BUNDLES, GRADER
    return jax.device_get(sample_trial(jax.random.key(0), *arguments))


@pytest.mark.parametrize(
    "settings", [{}, {"position_bias": 0.8}, {"collusion": 0.5}, {"item_effect_sd": 2.0}], ids=str
)
def test_win_frequencies_match_the_documented_utilities(settings):
    classroom, (truth, pairs) = Classroom(**settings), sample_classroom(**settings)
    is_member = truth.latent.is_colluding
    assert is_member.sum() == classroom.collusion * STUDENT_COUNT
    utility = truth.score[BUNDLES] + 3 * (is_member[GRADER, None] & is_member[BUNDLES])
    difference = utility[:, 0] - utility[:, 1] + classroom.position_bias
    variance = 2 / truth.reliability[GRADER] + 2 * classroom.item_effect_sd**2
    expected = ndtr(difference / np.sqrt(variance))[::2]
    residual = (pairs.winner == BUNDLES[:, 0])[::2] - expected
    for is_selected in difference[::2] > 0, difference[::2] < 0, is_member:
        sd = np.sqrt(np.sum(expected * (1 - expected), where=is_selected))
        assert abs(residual[is_selected].sum()) <= 4 * sd


def test_item_effects_persist_between_a_graders_views():
    truth, pairs = sample_classroom(item_effect_sd=1000)
    assert np.mean(pairs.winner[::2] == pairs.winner[1::2]) > 0.99
    is_correct = truth.score[pairs.winner] > truth.score[pairs.loser]
    assert is_correct.mean() == pytest.approx(0.5, abs=4 * 0.5 / STUDENT_COUNT**0.5)


def test_marks_follow_the_given_scores_and_scale():
    scores = np.linspace(-1, 1, STUDENT_COUNT)
    truth, marks = sample_classroom(scores=scores, marking=Marking(500, 20, 30, 10, 1000))
    np.testing.assert_allclose(truth.score, scores, atol=1e-6)
    error = (marks.value - 530 - 20 * scores[marks.item]).reshape(STUDENT_COUNT, 4).mean(1)
    z_score = error / np.sqrt(10**2 + 20**2 / truth.reliability / 4)
    assert abs(z_score.mean()) < 4 / STUDENT_COUNT**0.5
    assert z_score.std() == pytest.approx(1, abs=4 / (2 * STUDENT_COUNT) ** 0.5)
    assert (marks.value % 1 == 0).all()


@pytest.mark.parametrize(
    ("policy", "graders"), [("random", None), pytest.param("nearest", 8, marks=pytest.mark.slow)]
)
def test_bundles_stay_within_sections_of_unequal_size_and_level(policy, graders):
    classroom = Classroom(prior_sd=0.01, sections=[1, 2, 1], section_sd=5)
    config = create_config(36, 3, truth=classroom, policy=policy, graders=graders)
    truth, orders = jax.device_get(simulate_trials(config, 0, np.arange(1, dtype=np.uint32)))
    section = np.repeat([0, 1, 2], [9, 18, 9])
    grader_section = section if graders is None else np.repeat([-1, 0, 1, 2], [36, 2, 4, 2])
    item, grader = orders.item[orders.weight > 0], orders.grader[orders.weight > 0]
    assert (section[item] == grader_section[grader, None]).all()
    review_counts = np.bincount(item.ravel())
    assert np.bincount(section, review_counts).tolist() == [27, 54, 27]
    # Two graders of nine items run out of unseen ones, and that rule precedes the balance.
    assert np.abs(review_counts - 3).max() <= (graders is not None)
    assert (item != grader[:, None]).all()
    assert np.flatnonzero(np.abs(np.diff(truth.score[0])) > 0.1).tolist() == [8, 26]


def test_outside_graders_follow_the_students_and_misfits_count_only_them():
    simulated = simulate(12, RBTL(a=1.0), size=3, graders=4, misfits=Misfits(reversed=0.25))
    assert np.bincount(simulated.data.grader).tolist() == [0] * 12 + [3] * 4
    assert set(simulated.kind[:12]) == {"absent"}
    assert sorted(simulated.kind[12:]) == ["model", "model", "model", "reversed"]


def test_fixed_design_is_used_in_every_trial():
    design = FixedDesign([[0, 1, 2], [1, 2, 3], [0, 2, 3]], [3, 0, 1])
    result = sweep(4, policy=design, model=RankAverage(), trials=2)
    assert result.table[["size", "reviews"]].to_numpy().tolist() == [[3, 3]]
    data = result.regenerate(1).data
    np.testing.assert_array_equal(np.sort(data.item.reshape(3, 3)), design.bundles)
    np.testing.assert_array_equal(data.grader, design.grader)


@jax.tree_util.register_static
@dataclass(frozen=True)
class ColumnGenerator:
    """Item i has the score i and the covariate 10 i, and there is no noise."""

    kind: type

    def sample_truth(self, key, n_items, n_graders):
        return Truth(jnp.arange(n_items))

    def sample_judgements(self, key, truth, bundles, grader):
        item = jnp.sort(bundles, descending=True)
        if self.kind is Pairs:
            winner, loser = item[:, :-1], item[:, 1:]
            return Pairs(winner, loser, covariates=10 * (winner - loser)[..., None])
        if self.kind is Orders:
            return Orders(item, length=jnp.full(len(item), 2), covariates=10 * item[..., None])
        criterion = jnp.broadcast_to(jnp.arange(6) // 3, (len(item), 6))
        return Marks(jnp.tile(item, 2), jnp.tile(item, 2) + 100 * criterion, criterion=criterion)


def sample_reversed_block(kind):
    population = Population(4, misfits=Misfits(reversed=1))
    design = np.int32([[1, 2, 3], [0, 2, 3]]), np.int32([0, 1])
    trial = sample_trial(jax.random.key(0), ColumnGenerator(kind), population, *design)
    return jax.tree.map(lambda column: column.tolist(), trial.judgements)


def test_optional_columns_follow_their_items_when_a_misfit_reorders_them():
    pairs, orders, marks = map(sample_reversed_block, (Pairs, Orders, Marks))
    assert pairs[:3] == ([2, 1, 2, 0], [3, 2, 3, 2], [0, 0, 1, 1])
    assert pairs.covariates == [[-10], [-10], [-10], [-20]]
    assert (orders.item[0], orders.covariates[0]) == ([2, 3, 1], [[20], [30], [10]])
    assert (marks.item[:6], marks.criterion[:6]) == ([1, 2, 3] * 2, [0, 0, 0, 1, 1, 1])
    assert marks.value[:6] == [3, 2, 1, 103, 102, 101]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Classroom(collusion=2), "collusion must lie"),
        (lambda: Classroom(sections=[1, 0]), "sections must lie"),
        (lambda: Classroom(scores=[np.nan]), "one finite number"),
        (lambda: sweep(9, truth=Classroom(scores=[1, 2])), "scores has 2 values"),
        (lambda: sweep(9, truth=Classroom(sections=2)), "fewer sections"),
        (lambda: FixedDesign([[1, 1]], [0]), "repeats an item"),
        (lambda: FixedDesign([[1, 2]], [0, 3]), "one grader per bundle"),
        (lambda: sweep(9, policy=FixedDesign([[1, 2]], [9])), "graders must be from 0 to 8"),
        (lambda: sweep(9, size=3, policy=FixedDesign([[1, 2]], [0])), "omit size"),
    ],
)
def test_invalid_settings_raise_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()
