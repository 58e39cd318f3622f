"""One call of a fit function: its randomness, its checkpoint, its training and its report."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from optax import GradientTransformation as Optimizer
from tqdm.auto import tqdm

from tsa_jax.core.arrays import check_count, host_rng
from tsa_jax.io.files import PathLike
from tsa_jax.learning import polish
from tsa_jax.learning.assembly.model import Request
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.gradient_fit import TrainingCallbacks, train_params
from tsa_jax.learning.learner import Learner, Outcome
from tsa_jax.learning.report import Report, assess
from tsa_jax.learning.runtime.noise import NOISE_LEVELS, NoiseSample, log_likelihood, rescale
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.learning.verdict import REASONS
from tsa_jax.models import Params, frequency_table
from tsa_jax.training.checkpoint import Checkpoint


@dataclasses.dataclass
class Run:
    """What every kind of fit needs besides its model."""

    key: PRNGKeyArray
    pairs: Pairs
    learn_prior: bool
    path: PathLike | None
    every: float
    progress: bool

    def __post_init__(self) -> None:
        self.seed, self.rng = np.asarray(jax.random.key_data(self.key)), host_rng(self.key)
        if len(set(self.pairs.processes.all_gather(self.seed.tobytes))) > 1:
            raise ValueError("every process must be given the same key")

    def train[P: Params](
        self, first: P, origin: P, optimizer: Optimizer | None, steps: int, batch: int
    ) -> tuple[P, Report]:
        """The user's `origin` stands for `first` in a checkpoint, as machines round differently."""
        check_count("steps", steps, minimum=1)
        check_count("batch_size", batch, minimum=1)
        checkpoint = self._checkpoint(origin, frequency_table(first), steps, batch)
        sample = NoiseSample(self.rng, self.pairs)
        params, curve = train_params(
            self.rng,
            sample.solved(first),
            self.pairs,
            objective=log_likelihood,
            learning_rate=0.25 / math.sqrt(self.pairs.dimension),
            optimizer=optimizer,
            fields=("basis", *NOISE_LEVELS, *(["prior"] if self.learn_prior else [])),
            step_count=steps,
            batch_size=batch,
            callbacks=TrainingCallbacks(self.progress, checkpoint, self._finished),
        )
        params = sample.solved(params)
        checkpoint.write(result := self._finished(params))
        failed, _ = self._alone(params.basis.shape[1] // 2, lambda own: own.failed_test(params))
        return result, self._report(Outcome(params, failed, None), curve, "training")

    def search[P: Params](
        self, request: Request[P], steps: int | None = None, batch: int = polish.BATCH
    ) -> tuple[P, Report]:
        """`steps` of Adam follow if they are asked for, or if there is more for them to learn."""
        check_count("steps", 1 if steps is None else steps, minimum=1)
        check_count("batch_size", batch, minimum=1)
        pairs, asked = self.pairs, [request.planes, request.parameters, request.known]
        checkpoint = self._checkpoint("search", request.name, asked, request.start, steps, batch)
        notes, scores = checkpoint.notes, np.zeros(0)
        if isinstance(checkpoint.model, request.kind):
            params = checkpoint.model  # for its structure: `restore` restores the rest
        else:
            outcome, scores = self._alone(request.planes, lambda own: own.learn(request))
            params, notes["failed"], notes["parameters_needed"] = outcome
        params, scores = checkpoint.restore("start", (params, scores))
        curve, learn = None, ("prior",) * self.learn_prior
        learn += ("basis",) * (steps is not None or len(pairs.starts) > 2)
        if learn:
            callbacks = TrainingCallbacks(self.progress, checkpoint, self._finished)
            params, curve = polish.polish(
                self.rng,
                params,
                pairs,
                fields=learn,
                step_count=steps or polish.STEPS,
                batch_size=batch,
                callbacks=callbacks,
            )
        checkpoint.write(result := self._finished(params))
        outcome = Outcome(params, notes["failed"], notes["parameters_needed"])
        if curve is None:
            return result, self._report(outcome, scores, "search")
        return result, self._report(outcome, curve, "training")

    def _alone[Tree](
        self, planes: int | None, work: Callable[[Learner], Tree]
    ) -> tuple[Tree, np.ndarray]:
        """The learner reads only a sample, so the largest part serves, and no pair has to travel.

        With the result comes the held-out criterion at each step of EM.
        """
        scores: list[float] = []

        def tick(score: float | None) -> None:
            scores.extend([] if score is None else [score])
            bar.update()

        def own() -> tuple[Tree, np.ndarray]:
            rng = host_rng(jax.random.fold_in(self.key, 1))
            result = work(Learner(rng, Sample.of(rng, self.pairs.alone(planes), tick)))
            return result, np.array(scores)

        with tqdm(
            desc="finding planes", unit=" steps", disable=not self.progress, leave=False
        ) as bar:
            return self.pairs.processes.broadcast_from(
                int(np.diff(self.pairs.starts).argmax()), own
            )

    def _checkpoint(self, *settings: object) -> Checkpoint:
        pairs = self.pairs
        data = [array for array in (pairs.x, pairs.y, pairs.angles) if array is not None]
        arguments = [self.seed, self.learn_prior, pairs.dtype.name, settings]
        return Checkpoint(self.path, self.every, pairs.processes, data, arguments)

    def _finished[P: Params](self, params: P) -> P:
        return jax.device_put(self.pairs.shaped(rescale(params, self.pairs.scale)))

    def _report[P: Params](self, outcome: Outcome[P], curve: np.ndarray, curve_kind: str) -> Report:
        if outcome.failed:
            message = f"no group structure found, so do not trust it: {REASONS[outcome.failed]}"
            warnings.warn(message, stacklevel=5)
        return assess(outcome.params, self.pairs, curve, curve_kind, outcome.failed, outcome.needed)
