from kvrelay.core.network import bearer


def test_the_dashboard_shows_each_tenant_but_not_to_a_tenant(browser, start_kvrelay):
    section = {"search": {"api_key_env": "KEY", "weight": 3, "max_concurrent_requests": 9}}
    cluster = start_kvrelay(tenants=section, env={"KEY": "a", "KVRELAY_API_KEY": "root"})
    body = {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
    cluster.coordinator.post("/v1/completions", body, headers=bearer("a")).ok()
    with browser.open(f"{cluster.url}/dashboard") as page:
        page.log_in("a")
        page.wait_for("#refusal", "refused")
        page.log_in("root")
        page.wait_for("#requests", "(search)")
        row = page.each("#tenants tbody tr:last-child td")
        assert row == ["search", "0", "3", "0 of 9", "0", "1", "0", "3 + 2", "0 ms"]
        assert page.events("Runtime.exceptionThrown") == []
