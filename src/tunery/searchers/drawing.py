"""Offers the default search in memory, for trials that draw their parameters in the caller."""

from collections.abc import Callable, Sequence

from tunery.model import facts
from tunery.model.hints import hinted_values, split_request
from tunery.model.interfaces import Suggestion
from tunery.model.spec import Objective, spec_without_target
from tunery.model.trials import as_score
from tunery.model.values import Json, Step
from tunery.searchers.auto import AutoSearch
from tunery.searchers.growing import GrowingSearch, IsNew
from tunery.space.draws import usable_domain
from tunery.space.space import Space


class DrawSearch:
    """The default searcher, told of trials one call at a time. It has no folder and no lock.

    A trial is known by any number of the caller's. Only one thread may call it at a time.
    """

    def __init__(self, objectives: Sequence[Objective], seed: int) -> None:
        self._search = GrowingSearch(AutoSearch(Space({}), seed))
        self._search.observe(facts.Opened("", 1, spec_without_target(objectives), "", "", 0))
        self._known: set[int] = set()

    def propose(self, trial: int, quickly: bool = False) -> dict[str, Json]:
        """Begin a trial, and return the values that it should use if it draws those names.

        With `quickly`, no model is fitted. Nothing is proposed before the first draw, or once every
        config has been tried. The caller draws at random whatever is missing or out of range.
        """
        method = "suggest_quickly" if quickly else "suggest"
        suggest: Callable[[IsNew], Suggestion | None] = getattr(self._search, method)
        request, position = suggest(lambda _: True) or Suggestion({})
        hints = split_request(request)[1]
        self._begin(facts.Created(trial, {}, 0, "search", position, hints=hints))
        return hinted_values(hints)

    def draw(self, trial: int, name: str, value: Json, domain: Json) -> None:
        """Take note of a value that a trial uses, whoever chose it."""
        self._begin(facts.Created(trial, {}, 0, "added"))
        if name:
            self._search.observe(facts.Drawn(trial, name, value, usable_domain(domain, value)))

    def end(
        self,
        trial: int,
        status: facts.Outcome,
        scores: Sequence[float | None] = (),
        step: Step = 0,
    ) -> None:
        """Take note of a trial's result. One that was `stopped` had its `scores` at `step`."""
        self._begin(facts.Created(trial, {}, 0, "added"))
        score, *rest = [as_score(each) for each in scores] or [None]
        others = tuple(rest)
        if status == "stopped" and step > 0 and score is not None:
            self._search.observe(facts.Reached(trial, step, step, score, False, others))
        self._search.observe(facts.Ended(trial, status, "", score=score, others=others, step=step))

    def _begin(self, created: facts.Created) -> None:
        if created.trial not in self._known:
            self._known.add(created.trial)
            self._search.observe(created)
