defaults: [DQN-ME, _self_]
name: DQN-ME-S
env_batch_size: 8
num_dqn_training_steps: 24
reeval_factor: 60
