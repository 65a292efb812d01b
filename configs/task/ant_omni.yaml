_target_: refqd_mpi.tasks.navigation.AntOmni
name: ant_omni
robot: ant
offset_per_step: 3.0
