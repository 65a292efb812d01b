_target_: refqd_mpi.tasks.locomotion.Locomotion
name: humanoid_uni
robot: humanoid
offset_per_step: 0.0
