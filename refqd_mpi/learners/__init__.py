"""Off-policy learners and their replay buffer."""
