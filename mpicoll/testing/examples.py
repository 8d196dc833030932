"""Hypothesis on several ranks: the same examples everywhere, and failures shrunk together.

Hypothesis is deterministic given its seed and each example's outcome, so the ranks share outcomes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import pytest
from hypothesis import HealthCheck, Phase, reject, settings
from hypothesis.errors import UnsatisfiedAssumption

from mpicoll.errors import name_ranks
from mpicoll.testing.rank import FailedElsewhere, Interrupted, Rank

_EXAMPLE = "example"
_PROFILE = "mpicoll"


class CannotShrink(BaseException):
    """Carries a failure past hypothesis, which would otherwise try more examples on this rank alone."""


def keep_in_step(item: Any, rank: Rank) -> None:
    # This also reaches a @given function defined inside a test, which gets the same examples but fails alone.
    settings.register_profile(_PROFILE, _repeatable(settings()))
    settings.load_profile(_PROFILE)
    # Hypothesis harvests literals from whichever modules a rank happens to have imported.
    providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
    if hasattr(providers, "_get_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants
    if isinstance(getattr(getattr(item, "cls", None), "settings", None), settings):  # a state machine
        item.cls.settings = _repeatable(item.cls.settings)
    function = getattr(item, "obj", None)
    test: Any = getattr(function, "__func__", function)
    if hasattr(test, "_hypothesis_internal_use_settings") and hasattr(test, "hypothesis"):
        test._hypothesis_internal_use_settings = _repeatable(test._hypothesis_internal_use_settings)
        if not hasattr(test, "_mpicoll_in_step"):
            test._mpicoll_in_step = True
            test.hypothesis.inner_test = _sharing_outcome(test.hypothesis.inner_test, rank)


def _repeatable(chosen: settings) -> settings:
    """Nothing that differs between ranks may steer the search: not a clock, a stored example or a traced line."""
    suppressed = [*chosen.suppress_health_check, HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
    return settings(
        chosen,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[phase for phase in chosen.phases if phase is not Phase.explain],
        suppress_health_check=list(dict.fromkeys(suppressed)),
    )


def _sharing_outcome(example: Callable[..., Any], rank: Rank) -> Callable[..., Any]:
    @functools.wraps(example)
    def run_example(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result, error, outcome = None, None, "passed"
        try:
            result = example(*args, **kwargs)
        except UnsatisfiedAssumption:
            outcome = "rejected"
        except (Exception, pytest.fail.Exception) as failure:
            error, outcome = failure, "failed"
        ranks = rank.meet(_EXAMPLE, outcome)
        if ranks is None or any(place != _EXAMPLE for place, _ in ranks):
            if error is None:
                raise Interrupted(rank.interrupted or "another rank has left the test")
            raise CannotShrink(f"{error!r} with {kwargs}, while other ranks were waiting for this one") from error
        if error is not None:
            raise error
        if failed := [index for index, (_, outcome) in enumerate(ranks) if outcome == "failed"]:
            raise FailedElsewhere(f"this example failed on {name_ranks(failed)}")
        if any(outcome == "rejected" for _, outcome in ranks):
            reject()
        return result

    return run_example
