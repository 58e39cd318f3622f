import jax
import jax.numpy as jnp
from jax import lax

from tsa_jax.core.platforms import anywhere


def test_a_condition_stays_one_under_vmap():
    def chosen(x):
        return lax.cond(anywhere(x > 4), lambda: -x, lambda: x)

    twice, x = jax.vmap(jax.vmap(chosen)), jnp.arange(6).reshape(2, 3)
    assert (twice(x) == -x).all()
    assert (twice(x - 1) == x - 1).all()
