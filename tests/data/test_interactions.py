import numpy as np
import pytest

from fedloom.data.preprocessing import preprocessor
from fedloom.data.shards import Spec
from tests.data.helpers import content, load, refusal, write

RATINGS = "7::01::5::300\n7::02::3::100\n8::02::4::100\n7::03::1::200\n9::01::2::100\n9::7::3::100\n"


def ratings(folder, data=RATINGS, **options):
    return {"type": "interactions", "path": write(folder / "ratings.dat", data), **options}


def test_each_users_last_rating_is_held_out_and_ids_share_one_table(tmp_path):
    shards = load(ratings(tmp_path))
    assert shards.spec == Spec((2,), 1, "regression", 3 + 4 + 2)
    assert shards.client_names() == ["7", "8", "9"]
    assert (shards.train.y[:, 0].tolist(), shards.train.sizes.tolist()) == ([3, 1, 4, 2], [2, 1, 1])
    assert (shards.test.y[:, 0].tolist(), shards.test.sizes.tolist()) == ([5, 3], [1, 0, 1])
    users, items = np.concatenate([shards.train.x, shards.test.x]).T
    assert (len({*users}), len({*items}), {*users} & {*items}) == (3, 4, set())


def test_a_header_and_dates_give_the_same(tmp_path):
    table = "User,Item,Rating,Timestamp\n" + RATINGS.replace("::", ",")
    for day in "123":
        table = table.replace(f"{day}00", f"2024-01-0{day} 10:00")
    assert content(load(ratings(tmp_path, table))) == content(load(ratings(tmp_path)))
    assert "line 2: 'Timestamp' is '03/01/2024" in refusal(ratings(tmp_path, table.replace("2024-01-03", "03/01/2024")))


def test_clicks_with_further_fields_and_a_random_split(tmp_path):
    data = "user,item,hour,click\n" + "".join(f"u,i{n % 4},{n % 3 or ''},{n % 2}\n" for n in range(10))
    shards = load(ratings(tmp_path, data, output_column="click", categorical_columns=["hour"], hold_out_last=False))
    assert shards.spec == Spec((3,), 2, "classification", 1 + 4 + 3 + 3)
    assert len(shards.test) == 2


@pytest.mark.parametrize("table_rows", [None, 10**10])
def test_ids_are_spread_and_the_preprocessing_finds_them_again(tmp_path, table_rows):
    data = "".join(f"{n}::0{n}::{n % 5}\n" for n in range(400))
    shards = load(ratings(tmp_path, data, table_rows=table_rows))
    early = shards.train.x[:100] / shards.spec.vocabulary
    assert np.histogram(early, 4, (0, 1))[0].min() > 30
    encode = preprocessor(shards.preprocessing, shards.spec, shards.divisor)
    assert (encode({"user": range(400), "item": range(400)}) == shards.train.x).all()
    assert not np.isin(encode({"user": ["new"], "item": ["new"]}), shards.train.x).any()


@pytest.mark.parametrize(("line", "column"), [("::01::5::1", "user"), ("7::01::::1", "rating"), ("7::1::5::", "time")])
def test_a_missing_cell_is_named(tmp_path, line, column):
    assert f"line 7: '{column}' is missing" in refusal(ratings(tmp_path, RATINGS + line))


def test_a_slip_among_numbered_users_is_named(tmp_path):
    assert "'#REF!'" in load(ratings(tmp_path, RATINGS + "#REF!::01::5::1")).notes[0]


@pytest.mark.system
def test_real_movietweetings(real_data):
    shards = load({"type": "interactions", "path": real_data / "movietweetings_100k/ratings.dat"})
    assert (shards.clients, len(shards.train) + len(shards.test)) == (16_554, 100_000)
    assert np.sqrt(np.square(shards.test.y - shards.train.y.mean()).mean()) == pytest.approx(1.90, abs=0.005)
