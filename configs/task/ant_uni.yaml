_target_: refqd_mpi.tasks.locomotion.Locomotion
name: ant_uni
robot: ant
offset_per_step: 3.24
