"""XLA without its optimisers, which compiles four times as fast.

Vector code is where bits could come to depend on a shape or a place in a batch, so the tests that
look for such a dependence do without this.
"""

from unittest import mock

from jax._src import compiler

from tests.support.jobs import UNOPTIMISED


def unoptimised():
    """Return a patch for this process, which reads XLA_FLAGS only once."""
    options_of = compiler.get_compile_options

    def hasty_options_of(*arguments, env_options_overrides=None, **named):
        overrides = UNOPTIMISED | (env_options_overrides or {})
        return options_of(*arguments, env_options_overrides=overrides, **named)

    return mock.patch.object(compiler, "get_compile_options", hasty_options_of)
