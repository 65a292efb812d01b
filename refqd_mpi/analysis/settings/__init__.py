"""The settings of the commands that read runs. `--help` imports these, so they import no JAX."""
