defaults: [GAME-v5, _self_]
name: Pong-v5
qd_offset: 22
descriptor:
  - [2, 3, 4, 5]  # Moving.
