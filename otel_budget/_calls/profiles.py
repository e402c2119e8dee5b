"""What earlier replies taught us about hosts, models and conversations."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import TYPE_CHECKING

from otel_budget._budgets.wait_queue import WaitQueue
from otel_budget._prices.rates import Rates
from otel_budget._util.background import after_fork
from otel_budget._util.recent import Recent

if TYPE_CHECKING:
    from otel_budget._budgets.hold import Demand, Hold


_ANSWERS_KEPT = 32
_FIRST_FLOOR, _LOWEST_FLOOR = 4_096, 2_048
_STREAM_FLOOR, _LOWEST_STREAM_FLOOR = 16_384, 8_192
_MANY_ANSWERS = 16


class ModelProfile:
    """What earlier replies have shown about one model name on one host."""

    served: str | None = None  # the priced model that answers to the name
    rates: Rates | None = None  # bounds on its rates, from the cost that the provider reports
    markup = 1.0  # how far its bill has been above its list price
    fee = 0  # and by how much more, in nanodollars
    hidden_input = 0  # tokens that the host adds to a prompt
    accepted_maximum: int | None = None  # the host took this maximum output, after it had rejected a larger one
    unpriced = False
    probe: Hold | None = None  # the one call that is finding out the price
    last_demand: tuple[object, Demand] | None = None  # for a request of that shape, until more is learnt
    other_max_field = False
    ignores_new_max_field = False  # an answer has been far longer than its `max_completion_tokens`
    cache_outside_input = False  # a reply has had more cached tokens than `input_tokens`, as Anthropic's own do
    rejects_usage_option = False
    uses_cache = False  # its latest call read from the provider's prompt cache
    seconds: float | None = None  # how long its latest call took

    def __init__(self) -> None:
        self.queue = WaitQueue()  # of the calls that wait for the probe
        self.answers: deque[tuple[int, bool]] = deque(maxlen=_ANSWERS_KEPT)  # the length, and whether we cut it

    def floor(self, stream: bool) -> int:
        """The smallest share worth taking, in output tokens. A stream's is high, since it cannot be sent again."""
        lengths = [length for length, _ in self.answers.copy()]
        if not lengths:
            return _STREAM_FLOOR if stream else _FIRST_FLOOR
        longest = max(lengths)
        if not stream:
            return max(_LOWEST_FLOOR, 2 * longest, 3 * sum(lengths) // len(lengths))
        all_short = len(lengths) >= _MANY_ANSWERS and 4 * longest <= _LOWEST_STREAM_FLOOR
        return max(_LOWEST_STREAM_FLOOR if all_short else _STREAM_FLOOR, 2 * longest)

    def cut_risk(self) -> float:
        """The chance that a share cuts the next answer. It is 1 until answers have been seen."""
        answers = self.answers.copy()
        return (sum(was_cut for _, was_cut in answers) + 1) / (len(answers) + 1)


_MOST_PROFILES = 2_000
_profiles: OrderedDict[tuple[str, str], ModelProfile] = OrderedDict()
prefix_tokens: Recent[int, int] = Recent()  # the input count of each recent prompt, by its hash
reply_tokens: Recent[str, int] = Recent()  # what the provider stores under the id of a reply, conversation or item
cached_prefixes: Recent[int, tuple[int, float]] = Recent()  # by how a chat begins: its cached tokens, and when
continued_output: Recent[int, int] = Recent()  # the length so far of an answer that comes over several requests
paid_containers: Recent[str, bool] = Recent()


def profile_of(url: str, model: str) -> ModelProfile:
    profile = _profiles.get((url, model))
    if profile is None:
        profile = _profiles.setdefault((url, model), ModelProfile())
        if len(_profiles) > _MOST_PROFILES:
            _profiles.popitem(last=False)
    return profile


def forget() -> None:
    for memory in (_profiles, prefix_tokens, reply_tokens, cached_prefixes, continued_output, paid_containers):
        memory.clear()


def _forget_waiters() -> None:
    for profile in _profiles.values():
        profile.queue.waiters.clear()


after_fork(_forget_waiters)
