"""A one-legged hopper with one contact: the model that the tests compile MJX for."""

from refqd_mpi import MujocoTask

pogo = MujocoTask(
    model="pogo.xml",
    reward=lambda data: data.forward_speed() - 0.01 * data.control_cost(),
    done=lambda data: data.has_fallen(min_height=0.2),
    descriptor=lambda data: [data.touching("foot"), data.displacement()[0]],
    descriptor_bounds=[(0, 1), (-1, 1)],
    average=[True, False],
    episode_len=40,
)
