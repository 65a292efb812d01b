# @package emitter
# Stands for the import path of any refqd_mpi.StatefulEmitter.
_target_: refqd_mpi.emitters.user_settings.UserEmitterSettings
name: MODULE:NAME
