from kvrelay.testing.chaos import Report


def report_of(**outcomes):
    report = Report(seed=1, min_success=0.99)
    report.kinds["ctx:kill"].update(outcomes, requests=sum(outcomes.values()))
    return report


def test_a_near_miss_is_not_rounded_up_to_the_bar():
    report = report_of(ok=197, failed=2, abandoned=1)
    assert report.problems() == ["only 197 of 199 succeeded; 99% must"]


def test_clients_that_left_do_not_count_against_the_bar():
    assert report_of(ok=198, failed=2, abandoned=50).problems() == []
