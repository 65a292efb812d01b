"""The genotype bytes that `emitter=ME` moves, beside sending each child once.

Four ranks on two of MPICH's fake nodes, so that accepted children must be rebuilt.
"""

from benchmarks.jobs import run_job

GENERATIONS = 100


def main() -> None:
    two_nodes = {"MPIR_CVAR_NUM_CLIQUES": "2"}
    job = run_job(4, "emitter=ME", f"generations={GENERATIONS}", environment=two_nodes)
    moved = sum(int(row["bytes_genotypes"]) for row in job.rows[1:]) / GENERATIONS
    whole = int(job.rows[-1]["n_evals"]) * job.genotype_bytes / GENERATIONS
    repairs = sum(int(row["digest_repairs"]) for row in job.rows)
    print(f"bytes a generation, measurements included: {moved:,.0f} ({repairs} repairs)")
    print(f"sending each child once: {whole:,.0f}, which is {whole / moved:,.0f} times as many")


if __name__ == "__main__":
    main()
