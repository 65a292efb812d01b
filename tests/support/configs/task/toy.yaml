_target_: tests.support.toy.Toy
name: toy
episode_len: 12
log_period: 1
