_target_: refqd_mpi.tasks.point_maze.PointMaze
name: pointmaze
offset_per_step: 2.3431
