"""`python -m refqd_mpi` with a hopper that never moves, since its physics is slow to compile.

Use it with engine=xla only: the SIMD engine would cache these kernels as the real robot's.
"""

import gc
import sys

from refqd_mpi.cli.main import main
from refqd_mpi.cluster.environment import prepare_environment

if __name__ == "__main__":
    prepare_environment()
    gc.set_threshold(50_000)  # Tracing makes millions of objects.
    import jax

    from refqd_mpi.tasks.robots import load_environment, without_notices

    with without_notices():
        from brax.spring import pipeline

    system = load_environment("hopper").sys
    q = system.init_q
    like = jax.eval_shape(lambda: pipeline.init(system, q, 0 * q, debug=True))  # With contacts.
    pipeline.init = lambda *_, **__: jax.tree.map(jax.numpy.ones_like, like)
    pipeline.step = lambda _, state, *__, **___: state
    sys.exit(main(sys.argv[1:]))
