_target_: refqd_mpi.tasks.navigation.AntMaze
name: antmaze
robot: ant
offset_per_step: 40.32
