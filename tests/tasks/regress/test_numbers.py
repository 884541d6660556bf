import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parfocal.tasks.regress.data.numbers import NotNumberError, read_numbers

nan = np.nan


@pytest.mark.parametrize(
    ("cells", "values", "unit"),
    [
        ("1.5|-2|3e-2|.5|+4.|1E3", [1.5, -2, 0.03, 0.5, 4, 1000], ""),
        ("1,5|\N{MINUS SIGN}2,25|7|1,5E-3", [1.5, -2.25, 7, 0.0015], ""),
        ("1,5|2.5", [1.5, 2.5], ""),
        ("1,250|0,125", [1.25, 0.125], ""),
        ("1,250|2,000.5|1,000,000|1,00,000", [1250, 2000.5, 1e6, 1e5], ""),
        ("1.250|2.000,5", [1250, 2000.5], ""),
        ("1.250|3.125|2", [1.25, 3.125, 2], ""),
        ("1 250,5|1\N{NARROW NO-BREAK SPACE}000|1'000", [1250.5, 1000, 1000], ""),
        ("|NA|n/a|NaN|#N/A|-|3", [nan] * 6 + [3], ""),
        ("$1,200.50|-$3|$-4|5", [1200.5, -3, -4, 5], "$"),
        ("12,5 €|3 €", [12.5, 3], "€"),
        ("45%|0|2.5 %", [45, 0, 2.5], "%"),
        ("12 m²|7.5 m2", [12, 7.5], "m2"),
    ],
)
def test_numbers_as_people_write_them(cells, values, unit):
    found = read_numbers(cells.split("|"))
    np.testing.assert_array_equal(found[0], values)
    assert found[1] == unit


@pytest.mark.parametrize(
    ("cells", "place", "problem"),
    [
        ("1|1,250", 1, "may be 1250 or 1.25"),
        ("950|1.200", 1, "may be 1.2 or 1200"),
        ("1 kg|500 g", 1, "not in 'kg'"),
        ("50%|0.5", 1, "not in '%'"),
        *((f"1|{cell}", 1, "no number") for cell in ("inf", "1e999", "#DIV/0!", "20-30", "1.2.3", "2 to 3", "10:30")),
        *((f"1|{cell}", 1, "no number") for cell in ("<5", ">100", "80+", "(5)", "2024-05-01", "1/2")),
    ],
)
def test_what_is_doubtful_is_refused(cells, place, problem):
    with pytest.raises(NotNumberError, match=problem) as caught:
        read_numbers(cells.split("|"))
    assert caught.value.place == place


def test_the_decimal_mark_can_be_set():
    assert [read_numbers(["1,250"], mark)[0][0] for mark in ("point", "comma")] == [1250, 1.25]
    with pytest.raises(NotNumberError, match="with a decimal point"):
        read_numbers(["1,5"], "point")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_what_python_writes_is_read_exactly(values):
    assert read_numbers(list(map(repr, values)))[0].tolist() == values
    assert read_numbers([repr(value).replace(".", ",") for value in values], "comma")[0].tolist() == values
