import pytest

from tests.support import nights, orders


@pytest.mark.slow
def test_thirty_nights_with_broken_exports_do_no_harm_and_keep_the_model_fresh(empty_site):
    folder = orders.write(empty_site.home.data)
    log = orders.orders(1400, days=95)
    products = empty_site.read("products.csv")
    first_night = orders.LAST_DAY - 65 * nights.DAY
    # A week of this small shop is too few orders to tell two versions apart.
    records = nights.simulate(empty_site.http, folder, log, products, first_night, judged_days=30)
    found = nights.summary(records)
    assert found["sound and promoted"] >= 0.9 * found["sound"], records
    assert (found["broken and promoted"], found["nights worse than the first"]) == ([], 0), records
