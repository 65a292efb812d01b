_target_: refqd_mpi.tasks.locomotion.Locomotion
name: hopper_uni
robot: hopper
offset_per_step: 0.9
