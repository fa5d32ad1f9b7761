from hypothesis import given
from hypothesis import strategies as st

from qmoe.text import StopStrings


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_the_text_ends_before_the_first_stop_however_the_pieces_fall(pieces, strings):
    whole, stops = "".join(pieces), StopStrings(strings)
    expected = whole, None
    for end in reversed(range(len(whole) + 1)):
        if ending := [string for string in strings if whole[:end].endswith(string)]:
            stop = max(ending, key=len)
            expected = whole[: end - len(stop)], stop
    assert ("".join(stops.cut(pieces)), stops.found) == expected


def test_only_a_possible_start_waits_and_nothing_is_read_past_the_stop():
    pieces = iter(["one <", "b two <e", "nd> three", "four"])
    assert list(StopStrings(["<end>"]).cut(pieces)) == ["one ", "<b two ", ""]
    assert list(pieces) == ["four"]
