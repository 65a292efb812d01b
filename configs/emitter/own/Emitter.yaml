# @package emitter
# Stands for the import path of any refqd_mpi.Emitter.
_target_: refqd_mpi.algorithms.map_elites.emitters.own.OwnSettings
name: MODULE:NAME
