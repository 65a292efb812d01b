_target_: refqd_mpi.tasks.navigation.AntTrap
name: anttrap
robot: ant
offset_per_step: 3.38
