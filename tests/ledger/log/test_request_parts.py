from hypothesis import given
from hypothesis import strategies as st

from ledger.log.json_value import to_json
from ledger.log.request_parts import RequestSplitter, put_together

# Few values, some the start of others, so that lists often begin with the same bytes.
ITEMS = st.lists(
    st.sampled_from(["a", "a,", "", None, [], [1], [1, 2], [12], {"é": 1}]), max_size=4
)
REQUESTS = ITEMS | st.dictionaries(st.sampled_from(["m", "né", "a b"]), ITEMS | st.just({"k": []}))


@given(st.lists(REQUESTS, max_size=8))
def test_a_request_splits_the_same_whatever_came_before(requests):
    splitter = RequestSplitter()
    for request in requests:
        shape, pieces, size_bytes = splitter.take_apart(request)

        assert put_together(shape, [piece.value() for piece in pieces]) == request
        assert size_bytes == len(to_json(request).data)


def test_a_message_that_was_changed_in_place_is_read_again():
    splitter, messages = RequestSplitter(), [{"content": "one"}, {"content": "two"}]
    splitter.take_apart(messages)
    messages[0]["content"] = "uno"

    assert [piece.value() for piece in splitter.take_apart(messages).pieces] == messages
