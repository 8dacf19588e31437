import pytest


def slow_but(cases, *quick):
    """For `parametrize`: `make test` runs only the cases whose first value is among `quick`."""
    rows = [each if isinstance(each, tuple) else (each,) for each in cases]
    assert set(quick) <= {row[0] for row in rows}, quick
    return [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] not in quick)) for row in rows]
