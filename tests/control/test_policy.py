"""The real engine and drafters, on machines whose clock moves only when a fake model runs."""

import numpy as np
import pytest
from fakes import Clock, FakeModel, drafting, engine_for, finish, reciting, roofline, start

from foredraft.drafters.lookup import Lookup

VOCABULARY, PROMPT = 1024, 30


def invented(length, seed=0):
    """No token comes twice, so lookup has nothing to go on."""
    return np.random.default_rng(seed).permutation(VOCABULARY)[:length].tolist()


def calibrated(script, acceptance, seed=0):
    """At position i, the first choice is right about `acceptance(i)` of the time."""
    random = np.random.default_rng(seed)
    table = np.zeros((len(script) + 1, VOCABULARY), np.float32)
    for i, token in enumerate(script):
        first = random.beta(3 * acceptance(i), 3 * (1 - acceptance(i)))
        probabilities = np.array(
            [first, *np.minimum((1 - first) * acceptance(i) / 2 ** np.arange(1, 4), first)]
        )
        rest = max(1 - probabilities.sum(), 1e-9)
        choices = (token + 1 + random.choice(VOCABULARY - 1, 4, replace=False)) % VOCABULARY
        if (rank := np.searchsorted(probabilities.cumsum(), random.random())) < 4:
            choices[rank] = token
        table[i] = np.log(rest / VOCABULARY)
        table[i, choices] = np.log(probabilities + 1e-9)
    # It finds its place by the last token, so that like a real model it needs just the end.
    places = {token: i + 1 for i, token in enumerate(script)}
    return lambda text: table[places.get(text[-1], 0)]


def overconfident(script):
    """Sure of itself, and always wrong."""
    return reciting([(token + 1) % VOCABULARY for token in script], VOCABULARY)


class Machine:
    def __init__(self, script, knee=8):
        self.script, self.clock, self._knee = script, Clock(), knee
        self._random = np.random.default_rng(0)
        self.target = self.model(reciting(script, VOCABULARY), 1)
        self.engine = engine_for(self.target)

    def model(self, logits, relative_cost):
        cost = roofline(0.1 * relative_cost, self._knee)
        return FakeModel(
            logits,
            clock=self.clock,
            cost=lambda tokens: cost(tokens) * self._random.normal(1, 0.02),
        )

    def start(self, *levels, prompt=PROMPT, **options):
        drafter = drafting(*levels, **options) if levels else None
        return start(self.engine, self.script[:prompt], len(self.script) - prompt, drafter)

    def run(self, *levels, prompt=PROMPT, **options):
        result = finish(self.engine, self.start(*levels, prompt=prompt, **options))
        assert result.token_ids == self.script[prompt:]
        return result.stats

    def spend(self, request, position, *models):
        """Runs on to a position. Gives the passes of the target and of each model, a token."""
        models, length = (self.target, *models), len(request.text)
        before = [len(model.passes) for model in models]
        while len(request.text) < position:
            self.engine.step([request])
        passes = np.array([len(model.passes) for model in models]) - before
        return passes / (len(request.text) - length)


def with_a_draft(knee, acceptance, relative_cost, length=400, **options):
    machine = Machine(script := invented(length), knee)
    draft = machine.model(calibrated(script, lambda i: acceptance), relative_cost)
    return machine.run([("draft", draft)], **options), machine


def test_trees_are_wider_when_tokens_are_cheap():
    narrow, middling, wide = (
        np.mean(with_a_draft(knee, 0.6, 0.02)[1].target.passes[-50:]) for knee in (2, 8, 32)
    )
    assert 1.5 * narrow < middling < wide / 1.5


def test_nothing_is_drafted_when_every_token_costs_a_pass():
    stats, machine = with_a_draft(1, 0.6, 0.05)
    assert np.mean(machine.target.passes[-200:]) < 1.05
    assert stats.decode_seconds < 1.03 * Machine(machine.script, 1).run().decode_seconds


@pytest.mark.parametrize("tokens", [128, 600])
@pytest.mark.parametrize(("knee", "relative_cost"), [(8, 0.05), (4, 0.1), (8, 0.3)])
@pytest.mark.parametrize("kind", ["unsure", "confidently wrong"])
def test_a_useless_draft_model_costs_under_three_percent(kind, knee, relative_cost, tokens):
    machine = Machine(script := invented(PROMPT + tokens), knee)
    logits = overconfident(script) if kind != "unsure" else calibrated(script[::-1], lambda i: 0.2)
    stats = machine.run([("draft", machine.model(logits, relative_cost))])
    assert Machine(script, knee).run().decode_seconds / stats.decode_seconds > 0.97


def test_a_draft_model_is_dropped_and_taken_up_again_as_the_text_turns():
    machine = Machine(script := invented(900))
    draft = machine.model(calibrated(script, lambda i: 0.01 if 200 <= i < 500 else 0.85), 0.1)
    request = machine.start([("draft", draft)])
    good, _, bad, _, again = (machine.spend(request, at, draft) for at in (200, 280, 500, 600, 900))
    assert good[0] < 0.4
    assert bad[1] < 0.25
    assert again[0] < 0.4


def test_a_model_known_to_be_useless_does_not_prefill_the_next_prompt():
    machine = Machine(script := invented(440))
    draft = machine.model(overconfident(script), 0.04)
    machine.run([("draft", draft)], prompt=400)
    draft.passes.clear()
    machine.run([("draft", draft)], prompt=400)
    assert sum(draft.passes) < 100


def test_a_draft_model_prefills_a_long_prompt_only_once_the_answer_proves_long():
    machine = Machine(script := invented(1020), knee=4)
    draft = machine.model(calibrated(script, lambda i: 0.85), 0.1)
    request = machine.start([("draft", draft)], prompt=700)
    machine.spend(request, 710)
    assert sum(draft.passes) < 100
    machine.spend(request, 900)
    assert machine.spend(request, 1020)[0] < 0.45


def test_a_slow_first_pass_does_not_switch_off_a_draft_model():
    machine = Machine(script := invented(140))
    draft = machine.model(calibrated(script, lambda i: 0.8), 0.15)
    request, usual = machine.start([("draft", draft)], prompt=8), draft.cost
    cold = iter([10])
    draft.cost = lambda tokens: usual(tokens) * next(cold, 1)
    assert machine.spend(request, 130)[0] < 0.4


def test_lookup_stops_and_resumes_between_copying_and_invention():
    fresh = invented(300)
    scrambled = np.random.default_rng(1).choice(fresh[:150], 200).tolist()
    machine = Machine(fresh + fresh[:150] + scrambled + fresh[150:], knee=3)
    request = machine.start([Lookup], prompt=300)
    assert machine.spend(request, 450)[0] < 0.35
    machine.spend(request, 650)
    assert np.mean(machine.target.passes[-100:]) < 3
    assert machine.spend(request, 800)[0] < 0.35


def test_the_better_of_two_draft_models_is_followed_as_the_text_changes():
    machine = Machine(script := invented(1000))
    early = machine.model(calibrated(script, lambda i: 0.85 if i < 500 else 0.1, seed=1), 0.1)
    late = machine.model(calibrated(script, lambda i: 0.1 if i < 500 else 0.85, seed=2), 0.1)
    request = machine.start([("late", late), ("early", early)])
    _, first, _, second = (machine.spend(request, at, early, late) for at in (150, 500, 650, 1000))
    assert first[1] > 3 * first[2]
    assert second[2] > 3 * second[1]
    assert max(first[0], second[0]) < 0.4


def test_a_costly_drafter_is_not_run_while_lookup_is_sure():
    fresh = invented(500)
    machine = Machine(script := fresh[:300] + fresh)
    draft = machine.model(calibrated(script, lambda i: 0.8), 0.25)
    request = machine.start([Lookup, ("draft", draft)], prompt=200)
    _, copying, _, inventing = (machine.spend(request, at, draft) for at in (330, 590, 650, 800))
    assert copying[1] < 0.03
    assert inventing[1] > 0.3


@pytest.mark.parametrize("gamma", ["auto", 6])
def test_a_subdraft_cuts_the_passes_of_its_model(gamma):
    def run(nested):
        machine = Machine(script := invented(400))
        middle = machine.model(calibrated(script, lambda i: 0.92, seed=1), 0.25)
        tiny = machine.model(calibrated(script, lambda i: 0.7, seed=2), 0.01)
        levels = [[("middle", middle)], [("tiny", tiny)]][: 1 + nested]
        return machine.run(*levels, gamma=gamma).decode_seconds, len(middle.passes)

    (seconds, passes), (nested_seconds, nested_passes) = run(False), run(True)
    assert nested_passes < 0.7 * passes
    assert nested_seconds < seconds


@pytest.mark.parametrize("knee", [2, 4, 8])
@pytest.mark.parametrize(("acceptance", "relative_cost"), [(0.5, 0.05), (0.7, 0.1), (0.9, 0.3)])
def test_auto_is_within_five_percent_of_the_best_fixed_gamma(knee, acceptance, relative_cost):
    speeds = {
        gamma: with_a_draft(knee, acceptance, relative_cost, 300, gamma=gamma)[0].tokens_per_second
        for gamma in ("auto", 1, 2, 3, 5, 7)
    }
    assert speeds["auto"] / max(speeds.values()) > 0.95


def test_many_requests_at_once_are_no_slower_than_plain_decoding():
    def seconds(drafted):
        machine = Machine(script := invented(200), knee=4)
        levels = [[("draft", machine.model(calibrated(script, lambda i: 0.6), 0.1))]] * drafted
        requests = [machine.start(*levels) for _ in range(8)]
        while unfinished := [request for request in requests if request.answer.result is None]:
            machine.engine.step(unfinished)
        return machine.clock()

    assert seconds(False) / seconds(True) > 0.97


def test_the_token_budget_goes_to_the_requests_whose_drafts_are_accepted():
    machine = Machine(script := invented(300), knee=12)
    rates = {"poor": 0.15, "good": 0.95}
    requests = {
        name: machine.start(
            [(name, machine.model(calibrated(script, lambda i, s=acceptance: s), 0.01))]
        )
        for name, acceptance in rates.items()
    }
    while unfinished := [each for each in requests.values() if each.answer.result is None]:
        machine.engine.step(unfinished)
    poor, good = (each.answer.result.stats for each in requests.values())
    assert (
        good.drafted / good.steps > 1.5 * poor.drafted / poor.steps
    )  # Though the poor asks first.


def test_drafting_gives_way_to_batching_as_load_rises():
    def drafted_a_step(count):
        machine = Machine(script := invented(120), knee=8)
        levels = [("draft", machine.model(calibrated(script, lambda i: 0.7), 0.02))]
        requests = [machine.start(levels) for _ in range(count)]
        while unfinished := [each for each in requests if each.answer.result is None]:
            machine.engine.step(unfinished)
        stats = [each.answer.result.stats for each in requests]
        return sum(s.drafted for s in stats) / sum(s.steps for s in stats)

    one, three, many = map(drafted_a_step, (1, 3, 16))
    assert one > 2 * three > 1
    assert many < 0.05
