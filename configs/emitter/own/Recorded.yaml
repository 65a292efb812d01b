# @package emitter
# Stands for any loop that a refqd_mpi.Recorder has recorded.
_target_: refqd_mpi.emitters.recorded.RecordedCellSettings
name: NAME (recorded)
