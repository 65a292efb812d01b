defaults: [PGA-ME, _self_]
name: PGA-ME-S
env_batch_size: 8
num_critic_training_steps: 24
reeval_factor: 60
