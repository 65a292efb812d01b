"""The settings of `framework=GPI-PD` and `GPI-LS`. The names are those of MORL-Baselines."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from refqd_mpi.common.settings import (
    AS_TUPLE,
    Count,
    Fraction,
    LayerSizes,
    Natural,
    NonNegative,
    Part,
    Positive,
    share_of,
)


class GPISettings(Part):
    """The settings of GPI, which docs/gpi.md explains."""

    steps_per_generation: Count = 250
    timesteps_per_iter: Count = 10_000
    weight_selection_algo: Literal["gpi-ls", "ols"] = "gpi-ls"

    net_arch: LayerSizes = Field((256,) * 4, min_length=1)
    num_nets: Count = Field(2, le=32)
    drop_rate: Fraction = Field(0.01, lt=1)
    layer_norm: bool = True
    one_hot_levels: Natural = Field(0, le=1000)
    use_gpi: bool = True
    initial_epsilon: Fraction = 0.01
    final_epsilon: Fraction = 0.01
    epsilon_decay_steps: Count | None = None

    learning_rate: NonNegative = 3e-4
    learning_rate_half_life: Count | None = None
    gamma: Fraction = 0.99
    batch_size: Count = Field(128, le=4096)
    tau: Fraction = 1.0
    target_net_update_freq: Count = 1000
    max_grad_norm: Positive | None = None
    buffer_size: Count = 1_000_000
    learning_starts: Natural = 100
    gradient_updates: Count = 20
    warmup_steps: Natural = 5000
    per: bool = True
    gpi_pd: bool = True
    alpha_per: Fraction = 0.6
    min_priority: Positive = 0.01

    dyna: bool = True
    dynamics_net_arch: LayerSizes = (256,) * 3
    dynamics_ensemble_size: Count = Field(5, le=100)
    dynamics_num_elites: Count = 2
    dynamics_normalize_inputs: bool = False
    dynamics_train_freq: Count = 250
    dynamics_rollout_starts: Natural = 5000
    dynamics_rollout_freq: Count = 250
    dynamics_rollout_batch_size: Count = Field(25_000, le=10_000_000)
    dynamics_rollout_len: Count = Field(1, le=1000)
    dynamics_uncertainty_threshold: NonNegative = 1.5
    dynamics_buffer_size: Count = 100_000
    real_ratio: Fraction = 0.5

    eval_mo_freq: Count = 10_000
    num_eval_weights_for_front: Count = Field(100, ge=2, le=1000)
    num_eval_episodes_for_front: Count = Field(5, le=10_000)
    num_eval_weights_for_eval: Count = Field(50, ge=2, le=1000)
    keep_best: bool = False
    ref_point: Annotated[tuple[float, ...], AS_TUPLE] = ()
    true_front: Annotated[str, Field(min_length=1)] | None = None
    """Points in brackets, or a file of them. Only a new run reads it."""
    save_interval: Natural = 0
    """The iterations from one kept policy to the next."""

    @property
    def generations_per_save(self) -> int:
        """The generations from one kept policy to the next, or 0 if none are kept."""
        return self.save_interval * self.timesteps_per_iter // self.steps_per_generation

    @property
    def real_batch_size(self) -> int:
        """How many transitions of a minibatch come from the task, and not from the model."""
        return share_of(self.batch_size, self.real_ratio)

    def epsilon(self, step: int) -> float:
        """Return the probability of a random action at this environment step."""
        if self.epsilon_decay_steps is None:
            return self.initial_epsilon
        share = min(max(step - self.learning_starts, 0) / self.epsilon_decay_steps, 1)
        return self.initial_epsilon + share * (self.final_epsilon - self.initial_epsilon)

    def rate(self, step: int) -> float:
        """Return the learning rate at this environment step."""
        half_life = self.learning_rate_half_life
        return self.learning_rate * (0.5 ** (step / half_life) if half_life else 1)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.gpi_pd and not self.per:
            raise ValueError(
                "framework.gpi_pd sets the replay's priorities, so it needs framework.per=true; "
                "turn off both or neither"
            )
        if self.dynamics_num_elites > self.dynamics_ensemble_size:
            raise ValueError(
                "framework.dynamics_num_elites is above framework.dynamics_ensemble_size"
            )
        if self.dyna and self.real_batch_size == 0:
            raise ValueError("framework.real_ratio leaves no real step in a batch; raise it")
        if self.save_interval and self.timesteps_per_iter % self.steps_per_generation:
            raise ValueError(
                "framework.save_interval keeps policies between generations, so "
                f"framework.timesteps_per_iter={self.timesteps_per_iter} must be a multiple of "
                f"framework.steps_per_generation={self.steps_per_generation}"
            )
        return self
