"""The validation data that a strategy can judge by."""

from copy import copy

from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.search.batches import Batches, form_of
from pstl_lightning.search.problem import Problem


def validation_batches(problem: Problem, needed: bool = True) -> Batches | None:
    """Return the validation data, if there is any.

    If the fitness cannot score it and some is ``needed``, every fifth training batch takes its place.
    """
    batches, train = problem.data.validation(), problem.train
    if batches is None or (not needed and form_of(batches.first) == form_of(train.first)):
        return batches
    try:
        if problem.leave_out_unscored(batches, leading=not needed) or not needed:
            return batches
        failure = "none has a finite fitness"
    except Exception as error:  # a training step can fail on another form of batch in any way
        failure = f"{type(error).__name__}: {cause_of(error)}"
    cause = f"The fitness cannot score validation batches ({failure})"
    if not needed:
        problem.note(f"{cause}, so cross-validation alone decides.")
        return None
    if train.count == 1:
        if not problem.fitness(train.first).isfinite().all():
            return None
        raise InputError(
            f"{cause}, and they decide what the search keeps. Give them the training batches' form, or give "
            "ParameterSearch a fitness= that takes both."
        )
    spared = set(list(train.sizes)[1::5])
    batches = copy(train)
    batches.leave_out(train.sizes.keys() - spared)
    train.leave_out(spared)
    problem.note(f"{cause}, so {batches.samples} training samples validate in their place.")
    return batches
