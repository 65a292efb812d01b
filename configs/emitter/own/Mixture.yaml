# @package emitter
# Stands for the import path of any refqd_mpi.Mixture.
_target_: refqd_mpi.config.mixture.MixtureSettings
name: MODULE:NAME
