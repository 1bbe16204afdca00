import fuzz
import pytest


@pytest.mark.parametrize("reader", fuzz.READERS)
def test_any_input_gives_a_table_or_a_user_error(reader):
    assert {fuzz.is_read(reader, seed) for seed in range(60)} == {True, False}
