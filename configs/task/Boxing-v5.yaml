defaults: [GAME-v5, _self_]
name: Boxing-v5
episode_len: 1800
qd_offset: 100
descriptor:
  - [1, 10, 11, 12, 13, 14, 15, 16, 17]  # Punching.
  - [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17]  # Moving.
