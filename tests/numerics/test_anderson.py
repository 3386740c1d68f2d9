import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.numerics import anderson


def test_a_few_slow_modes_are_solved_in_a_few_steps():
    rate, fixed_point = jnp.repeat(jnp.array([0.02, 0.1, 0.5, 1.0]), 5), jnp.linspace(-1, 1, 20)

    def run_iteration(_, carry):
        x, history = carry
        step = rate * (fixed_point - x)
        products = anderson.compute_inner_products(history, step)
        history = anderson.record_step(history, x + step, step, products, False)
        weights = anderson.solve_mixing_weights(history)
        return x + step + anderson.mix_iterates(weights, history.iterates), history

    start = jnp.zeros(20)
    x, _ = jax.lax.fori_loop(0, 20, run_iteration, (start, anderson.create_history(start, 20)))
    # Without acceleration, 0.98 ** 20 of the slowest mode would remain.
    np.testing.assert_allclose(x, fixed_point, atol=1e-3)
