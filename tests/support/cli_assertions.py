"""Assertions on the result of a command-line run."""


def assert_refused(result, *phrases):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result.err
    assert all(phrase in result.err for phrase in phrases), result.err
