"""The one learner of pairs: its list of starts, and the model and verdict that each leads to."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from tsa_jax.core.integers import distinct_directions
from tsa_jax.learning import verdict
from tsa_jax.learning.assembly import slots
from tsa_jax.learning.assembly.model import Request, assembled
from tsa_jax.learning.assembly.noise import linked
from tsa_jax.learning.em import filters, loop, units
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.orbit import Orbit, find_orbit, planes_of
from tsa_jax.learning.search import discovery, untying
from tsa_jax.models import Params, frequency_table


class Outcome[P: Params](NamedTuple):
    params: P
    failed: str | None  # a key of `verdict.REASONS`
    needed: str | None  # as `Report.parameters_needed`


@dataclasses.dataclass
class Learner:
    rng: np.random.Generator
    sample: Sample

    def learn[P: Params](self, request: Request[P]) -> Outcome[P]:
        """The outcome of the first start that passes; if none does, the first one's."""
        sample = self.sample
        if request.start is not None:
            fit = self._finished(_fit_of(sample, request.start), request)
            return self._judged(sample, fit, request)._replace(needed=None)
        starts = [self._from_pairs, self._from_orbit][: 1 + (sample.pairs.angles is None)]
        # Among a few examples, the search could pass by linking each to its neighbours.
        outcomes = (start(request) for start in (starts[::-1] if self._few else starts))
        failures = []
        for outcome in filter(None, outcomes):
            if not outcome.failed:
                return outcome
            failures.append(outcome)
        return failures[0]

    def failed_test(self, params: Params) -> str | None:
        return verdict.failed_test(self.rng, params, self.sample, lambda: self.orbit is not None)

    @functools.cached_property
    def orbit(self) -> Orbit | None:
        return find_orbit(self.rng, self.sample)

    @functools.cached_property
    def _few(self) -> bool:
        """Whether the examples are far fewer than the pairs."""
        rows = self.sample.rows[0]
        return len(np.unique(self.sample.pairs.examples(rows))) < len(rows) / 2

    def _from_pairs[P: Params](self, request: Request[P]) -> Outcome[P] | None:
        search = discovery.discover if request.tied else untying.discover
        fit, more = search(self.rng, self.sample, request.wanted(self.sample))
        return self._judged(self.sample, self._finished(fit, request), request, more)

    def _from_orbit[P: Params](self, request: Request[P]) -> Outcome[P] | None:
        if self.orbit is None:
            return None
        wanted, order = request.wanted(self.sample), self.orbit.order
        table = np.arange(1, min(order, wanted.columns // 2) + 1)[:, None]
        table = table if wanted.allowed is None else distinct_directions(wanted.allowed)
        return self._judged(*planes_of(self.sample, self.orbit, table), request)

    def _finished[P: Params](self, fit: Fit | None, request: Request[P]) -> Fit | None:
        """It converges before it is cut, or loud planes would drift towards clean ones."""
        if fit is None:
            return None
        sample, (_, columns, allowed) = self.sample, request.wanted(self.sample)
        if len(fit.train.log) < len(sample.train.x):
            fit = loop.started(sample, fit.filters, fit.links)
        fit = units.steadied(sample, loop.converge(sample, fit))
        return slots.strongest(sample, fit, columns // 2, allowed)

    def _judged[P: Params](
        self, sample: Sample, fit: Fit | None, request: Request[P], more: bool = False
    ) -> Outcome[P]:
        params = assembled(self.rng, sample, fit, request)
        failed = "more" if more else self.failed_test(params)
        table = frequency_table(params)
        spare = np.linalg.matrix_rank(table) < request.parameters <= len(table)
        needed = "more" if more else None if failed else "fewer" if spare else "as asked"
        return Outcome(params, failed, needed if request.tied else None)


def _fit_of(sample: Sample, params: Params) -> Fit:
    """A user's model, with its still planes as lines and its frequencies positive."""
    columns, links = linked(params)
    if links.frequencies is not None:
        columns, table = filters.forwards(columns, links.frequencies)
        halved = links.still & ~links.real
        columns = np.hstack([np.where(halved, columns.real, columns), columns[:, halved].imag])
        table = np.vstack([table, table[halved]])
        links = Links(table, np.abs(table).sum(axis=1) == 0)
    raw = filters.through(params.metric, filters.as_real(columns))
    offsets = (sample.frame.mean - (0 if params.centre is None else params.centre)) @ raw
    return loop.started(sample, filters.as_complex(sample.frame.filters_in(raw, offsets)), links)
