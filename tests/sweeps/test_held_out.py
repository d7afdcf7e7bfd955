"""Which sweeps could choose on another seed's test rows, and what ranks their trials."""

import pytest

from fedloom.core.errors import InputError
from fedloom.options.loading import validate
from fedloom.sweeps.dry_run import tuning_metrics
from fedloom.sweeps.held_out import rows_apart
from fedloom.sweeps.options import Sweep
from fedloom.sweeps.plan import plan_of
from tests.sweeps import own_work
from tests.sweeps.own_work import shards_of, source

TUNE = {"train.optimizer.learning_rate": {"choice": [0.1, 0.2]}}
OWN = own_work.__name__
DRAWN = {"source": source(own_work.numbered), "validation_split": 0.25}
WITH_TEST_SET = DRAWN | {"source": source(own_work.two_views)}
IID = {"partition": {"type": "iid", "clients": 4}}


def planned(data, base=None, **sweep):
    return plan_of(validate(Sweep, {"base": {"data": data, **(base or {})}, **sweep}))


@pytest.mark.parametrize("tune", [{}, TUNE], ids=["grid", "tuned"])
@pytest.mark.parametrize(
    ("data", "do_meet"),
    [
        (DRAWN, True),
        (DRAWN | IID, True),
        (DRAWN | {"seed": 3}, False),
        (WITH_TEST_SET, False),
        (WITH_TEST_SET | IID, False),
        (WITH_TEST_SET | IID | {"test_set": "matched"}, False),
        (WITH_TEST_SET | {"test_set": "resplit"}, True),
    ],
)
def test_only_where_seeds_meet_is_a_split_pinned_or_a_choice_withheld(data, do_meet, tune):
    plan = planned(data, tune=tune, seeds=2)
    first, second = (shards_of(plan.settings[0].experiment.model_copy(update={"seed": seed})) for seed in plan.seeds)
    assert bool({*map(bytes, first.validation.x)} & {*map(bytes, second.test.x)}) == do_meet
    expected = "pinned" if tune else "redrawn"
    assert rows_apart(plan, plan.seeds, shards_of) == {"base": expected if do_meet else "apart"}


@pytest.mark.parametrize(("tune", "seed", "expected"), [({}, 5, "apart"), (TUNE, 0, "apart"), (TUNE, 5, "pinned")])
def test_a_single_seed_meets_only_the_trials_of_another(tune, seed, expected):
    assert rows_apart(planned(DRAWN, tune=tune), [seed], shards_of) == {"base": expected}


def test_an_option_that_moves_the_test_rows_cannot_be_tuned():
    tune = {"data.partition.clients": {"choice": [3, 4]}}
    with pytest.raises(InputError, match=r"each value of data\.partition\.clients may draw other test rows"):
        tuning_metrics(planned(DRAWN | IID | {"seed": 0}, tune=tune), shards_of)
    assert tuning_metrics(planned(WITH_TEST_SET | IID, tune=tune), shards_of) == {"base": "validation_accuracy"}


def ranking_of(evaluation, loss=None, **sweep):
    data = DRAWN | {"source": source(own_work.masks)}
    base = {"train": {"loss": loss}, "evaluation": {"metrics": [f"{OWN}:dice", f"{OWN}:spill"], **evaluation}}
    plan = planned(data, base, tune=TUNE, **sweep)
    metric = tuning_metrics(plan, shards_of)["base"]
    return metric, plan.tuning_by(metric).direction


def test_trials_are_ranked_by_the_metric_that_leads():
    assert ranking_of({}) == ("validation_rmse", "minimize")
    assert ranking_of({}, f"{OWN}:dice_loss") == ("validation_dice", "maximize")
    assert ranking_of({}, report={"metrics": "test_dice"}) == ("validation_dice", "maximize")
    main = {"main": "spill", "direction": "below"}
    assert ranking_of(main, report={"metrics": "test_dice"}) == ("validation_spill", "minimize")


def test_trials_are_not_ranked_by_a_guess_at_the_direction():
    with pytest.raises(InputError, match=r"validation_spill, whose name does not tell.*evaluation\.direction"):
        ranking_of({"main": "spill"})


def test_a_variant_that_lacks_the_leading_metric_is_not_tuned_by_another():
    variants = {"with": {"evaluation.metrics": ["macro_f1"]}, "without": {}}
    plan = planned(WITH_TEST_SET, variants=variants, tune=TUNE, report={"metrics": "test_macro_f1"})
    with pytest.raises(InputError, match=r"In 'without'.*has no 'validation_macro_f1'"):
        tuning_metrics(plan, shards_of)


def test_trials_are_not_ranked_by_another_metric_where_a_strategy_might_log_the_reports():
    base = {"strategy": {"type": "python", "factory": f"{OWN}:Empty"}}
    with pytest.raises(InputError, match="has no 'validation_fairness'"):
        tuning_metrics(planned(WITH_TEST_SET, base, tune=TUNE, report={"metrics": "test_fairness"}), shards_of)


def test_losses_are_not_tuned_by_their_own_values():
    plan = planned(
        DRAWN | {"source": source(own_work.masks)},
        tune={"train.loss": {"choice": [None, f"{OWN}:dice_loss"]}},
        tuning={"metric": "validation_loss"},
    )
    with pytest.raises(InputError, match="has a validation_loss of its own"):
        tuning_metrics(plan, shards_of)
