# @package task
# Stands for the import path of any refqd_mpi.FunctionTask.
_target_: refqd_mpi.tasks.functions.VectorTask
name: MODULE:NAME
