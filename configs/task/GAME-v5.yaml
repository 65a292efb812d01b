# Any of EnvPool's Atari games: task=Breakout-v5 task.descriptor=[[1],[2,3]]
_target_: refqd_mpi.tasks.atari.Atari
name: GAME-v5
