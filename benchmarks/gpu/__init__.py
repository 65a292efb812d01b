"""What can be learnt of the GPU path without a GPU, and what a user with one can measure."""
