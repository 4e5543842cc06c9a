from kvrelay.testing.chaos.report import Report


def report_of(**outcomes):
    report = Report(seed=1, min_success=0.99)
    report.kinds["ctx:kill"].update(outcomes, requests=sum(outcomes.values()))
    return report


def test_a_near_miss_is_not_rounded_up_to_the_bar():
    report = report_of(ok=197, failed=2, abandoned=1)
    assert report.problems() == ["only 197 of 199 succeeded; 99% must"]


def test_clients_that_left_do_not_count_against_the_bar():
    assert report_of(ok=198, failed=2, abandoned=50).problems() == []


def test_a_429_under_overload_meets_the_bar_and_is_shown():
    report = report_of(ok=150, refused=50)
    assert (report.problems(), report.successes) == ([], "150 of 200 succeeded and 50 got 429")


def test_the_extra_traffic_and_the_rest_each_meet_the_bar_alone():
    drowned, failing = report_of(ok=90, failed=10), report_of(ok=10_000)
    drowned.extra.update(requests=10_000, ok=10_000)
    failing.extra.update(requests=100, ok=80, refused=10, failed=10)
    assert drowned.problems() == ["only 90 of 100 succeeded; 99% must"]
    assert failing.problems() == [
        "extra traffic: only 80 of 100 succeeded and 10 got 429; 99% must"
    ]
