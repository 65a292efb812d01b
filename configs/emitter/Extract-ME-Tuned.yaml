# The leaderboard's winner, for minutes on a robot with policies of 64-64. See docs/which-method.md.
defaults: [Extract-ME, _self_]
name: Extract-ME-Tuned
samples: 1
iso_sigma: 0.01
line_sigma: 0.1
