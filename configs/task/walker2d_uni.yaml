_target_: refqd_mpi.tasks.locomotion.Locomotion
name: walker2d_uni
robot: walker2d
offset_per_step: 1.413
