import pytest

from kvrelay.transfer.transport.lease_table import LeaseTable, MappedLeaseTable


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


def test_only_that_very_table_is_opened(table):
    descriptor = table.descriptor
    table.close()
    successor = LeaseTable()  # it gets the same file descriptor
    assert MappedLeaseTable.open(descriptor) is None
    assert MappedLeaseTable.open(b"garbage") is None
    assert mapped(successor)
