"""What earlier replies taught us about hosts, models and conversations."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from otel_budget._budgets.wait_queue import WaitQueue
from otel_budget._prices.rates import Rates
from otel_budget._util.background import after_fork
from otel_budget._util.recent import Recent

if TYPE_CHECKING:
    from otel_budget._budgets.budget import Demand, Hold


class ModelProfile:
    """About one model name on one host."""

    served: str | None = None  # the priced model that answers to the name
    rates: Rates | None = None  # bounds on its rates, from the cost that the provider reports
    markup = 1.0  # how far its bill has been above its list price
    fee = 0  # and by how much more, in nanodollars
    hidden_input = 0  # tokens that the host adds to a prompt
    max_output: int | None = None
    unpriced = False
    probe: Hold | None = None  # the one call that is finding out the price
    last_demand: tuple[object, Demand] | None = None  # for a request of that shape, until more is learnt
    other_max_field = False
    rejects_usage_option = False

    def __init__(self) -> None:
        self.line = WaitQueue()


_MOST_PROFILES = 2_000
_profiles: OrderedDict[tuple[str, str], ModelProfile] = OrderedDict()
prefix_tokens: Recent[int, int] = Recent()  # the input count of each recent prompt, by its hash
reply_tokens: Recent[str, int] = Recent()  # input and output by reply or conversation id, for calls that we counted
paid_containers: Recent[str, bool] = Recent()


def profile_of(url: str, model: str) -> ModelProfile:
    profile = _profiles.get((url, model))
    if profile is None:
        profile = _profiles.setdefault((url, model), ModelProfile())
        if len(_profiles) > _MOST_PROFILES:
            _profiles.popitem(last=False)
    return profile


def forget() -> None:
    for memory in (_profiles, prefix_tokens, reply_tokens, paid_containers):
        memory.clear()


def _forget_waiters() -> None:
    for profile in _profiles.values():
        profile.line.waiters.clear()


after_fork(_forget_waiters)
