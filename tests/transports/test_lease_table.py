from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.transfer.transport.lease_table import POSTED_BYTES, LeaseTable, MappedLeaseTable

KEY, OTHER_KEY = b"k" * 16, b"o" * 16


@pytest.fixture
def table():
    return LeaseTable()


def mapped(table):
    return MappedLeaseTable.open(table.descriptor)


def test_a_word_holds_until_it_is_cleared_and_never_again(table):
    view, word = mapped(table), table.add()
    assert view.holds(word)
    table.clear(word)
    following = table.add()
    assert (following[0], view.holds(word), view.holds(following)) == (word[0], False, True)


def test_each_grant_goes_to_exactly_one_of_the_receivers_and_the_sender(table):
    views, keys = [mapped(table) for _ in range(3)], [b"%16d" % number for number in range(500)]
    words = [table.add() for _ in keys]
    for word, key in zip(words, keys, strict=True):
        table.post(word, key, key + b"grant")

    def take_all(view):
        return [grant[:16] for key in keys if (grant := view.take(key))]

    with ThreadPoolExecutor(3) as threads:
        taken = threads.map(take_all, views)
        withdrawn = [key for key, word in zip(keys, words, strict=True) if table.withdraw(word)]
    assert sorted(withdrawn + [key for some in taken for key in some]) == sorted(keys)


def test_a_receiver_that_freezes_while_it_takes_a_grant_holds_up_nobody(table):
    frozen, word = mapped(table), table.add()
    table.post(word, KEY, b"first")
    assert frozen._try_lock(word)
    assert not table.withdraw(word)
    table.clear(word)
    following = table.add()
    assert following[0] != word[0], "the frozen one may yet write to its place"
    table.post(following, OTHER_KEY, b"second")
    assert (mapped(table).take(KEY), mapped(table).take(OTHER_KEY)) == (None, b"second")
    frozen.close()
    table.clear(following)
    assert table.add()[0] == word[0]


def test_a_grant_that_is_too_long_stays_with_the_sender(table):
    table.post(word := table.add(), KEY, bytes(POSTED_BYTES))
    assert (mapped(table).take(KEY), table.withdraw(word)) == (None, True)


def test_only_that_very_table_is_opened(table):
    descriptor = table.descriptor
    table.close()
    successor = LeaseTable()  # it gets the same file descriptor
    assert MappedLeaseTable.open(descriptor) is None
    assert MappedLeaseTable.open(b"garbage") is None
    assert mapped(successor)
