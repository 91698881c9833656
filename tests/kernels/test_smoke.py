"""Every kernel once: the first thing to run on a GPU, and what the sanitizers watch."""

import pytest

from support.smoke import CASES


def smoke_test(family):
    """A function for each family, so that one which hangs does not cost the others' cases."""

    @pytest.mark.places("cpu", "gpu", kernel=family)
    @pytest.mark.parametrize("case", CASES[family])
    def test(place, case):
        check = CASES[family][case](place.device, place.multiprocessors)
        check()

    return test


globals().update({f"test_{family}": smoke_test(family) for family in CASES})
