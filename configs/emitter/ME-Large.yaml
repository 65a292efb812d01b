# For up to 128 ranks. docs/learning.md says what so large a batch costs in quality.
defaults: [ME, _self_]
name: ME-Large
env_batch_size: 2048
reeval_factor: 1
