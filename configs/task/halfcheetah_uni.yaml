_target_: refqd_mpi.tasks.locomotion.Locomotion
name: halfcheetah_uni
robot: halfcheetah
offset_per_step: 9.231
