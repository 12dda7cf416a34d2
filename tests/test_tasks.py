from hypothesis import given, settings
from hypothesis import strategies as st

from packlake._common.tasks import cut_into_tasks


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9)), st.integers(1, 20), st.integers(1, 6))
def test_a_task_ends_with_the_piece_that_fills_it(sizes, most_bytes, most_pieces):
    def is_full(task):
        return sum(task) >= most_bytes or len(task) >= most_pieces

    pieces, taken = iter(sizes), []
    for task in cut_into_tasks(pieces, lambda size: (size, 1), lambda _, a, b: a >= most_bytes or b >= most_pieces):
        taken += task
        assert task and not is_full(task[:-1]) and (is_full(task) or taken == sizes)
        assert pieces.__length_hint__() == len(sizes) - len(taken)
    assert taken == sizes
