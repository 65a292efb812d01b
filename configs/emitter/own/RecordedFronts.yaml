# @package emitter
# Stands for any loop that a refqd_mpi.Recorder has recorded.
_target_: refqd_mpi.emitters.recorded.RecordedFrontSettings
name: NAME (recorded fronts)
