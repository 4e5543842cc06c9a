# Prometheus alert rules. Each description says what to do. The thresholds are starting points.
# The rules cover both engines, if Prometheus scrapes the coordinator's /scrape_targets in a job whose
# name starts with kvrelay. docs/operations.md has that configuration.
#   promtool check rules configs/alerts.yaml
groups:
  - name: kvrelay-availability
    rules:
      - alert: KvrelayNoServingWorker
        expr: kvrelay_coordinator_workers{state="serving"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no {{ $labels.role }} worker that takes requests"
          description: >-
            `kvrelay status` says why each worker is out. Start those that are down, and send
            DELETE /drain to any that were left draining, or POST /resume to a vLLM server that was
            left paused. If they run and yet are down, check the network, and that they have the
            coordinator's KVRELAY_CLUSTER_SECRET.

      - alert: KvrelayRequestsFailing
        expr: |
          sum by (instance) (rate(kvrelay_coordinator_requests_total{outcome!~"ok|cancelled|overloaded|invalid_request|invalid_api_key|not_found|request_too_large"}[5m]))
            / sum by (instance) (rate(kvrelay_coordinator_requests_total[5m])) > 0.02
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}, after retries"
          description: >-
            The failures on /dashboard, or /perf_metrics?failed=1, give each cause and both workers.
            If one worker is in all of them, POST /drain to it, search its log for the request ids,
            and restart it.

      - alert: KvrelayProcessDown
        expr: up{job=~"kvrelay.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: >-
            If its /live answers, it is still loading its model, or Prometheus sends the wrong
            secret. If not, read the end of its log and restart it. Its peers free what it held
            by themselves.

      - alert: KvrelayWorkerOutOfRotation
        expr: kvrelay_coordinator_workers{state=~"down|unhealthy"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }} workers that are {{ $labels.state }}: {{ $value }}"
          description: >-
            The others carry their load. `kvrelay status` names them. An unhealthy worker's /health
            says whether its engine has stalled or its blocks are stuck: restart it in either case.

      - alert: KvrelayUnpairedWorkers
        expr: kvrelay_coordinator_unpaired_workers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Workers that match none of the other role, and stand idle: {{ $value }}"
          description: >-
            `kvrelay status` names the field that differs, with both values. Finish the upgrade, or
            restart them with the same weights, dtype and version as their peers.

      - alert: KvrelayEtcdUnreachable
        expr: kvrelay_coordinator_etcd_reachable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd"
          description: >-
            Known workers go on serving, but new ones are not seen. Mend etcd or the way to it, and
            do not restart a coordinator meanwhile: it would know no workers.

  - name: kvrelay-hand-off
    rules:
      - alert: KvrelayTransfersFailing
        expr: |
          sum by (instance) (rate(kvrelay_transfers_total{outcome=~"timed_out|failed"}[5m]))
            / sum by (instance) (rate(kvrelay_transfers_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of transfers fail or time out on {{ $labels.instance }}"
          description: >-
            Retries may be hiding it from clients. Timeouts on ctx alone mean that nobody collects
            its leases, so look at the router and at gen. On both sides, they mean that the control
            port or the KV ports are blocked or congested.

      - alert: KvrelayOldLease
        expr: kvrelay_oldest_lease_age_seconds > 90
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A transfer on {{ $labels.instance }} has waited {{ $value | humanizeDuration }}"
          description: >-
            Gen renews a lease while its request queues, so gen is most likely full: add gen
            workers, or lower queue_timeout_ms. The lease ends by itself at max_lease_ms.
            GET /transfers lists it, and DELETE /transfers/ID ends it now.

      - alert: KvrelayBlocksStuck
        expr: kvrelay_stuck_blocks > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reuse {{ $value }} blocks"
          description: >-
            A read can still write to a failed transfer's memory, so it is kept out of use, and
            no answer is at risk. Look for a frozen GPU or network card. If the blocks do not come
            back, drain this worker and restart it.

      - alert: KvrelayTcpLink
        expr: kvrelay_links{transport=~".*tcp.*"} > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} moves KV over TCP"
          description: >-
            On one host this is a mistake, and `kvrelay doctor` finds its cause. Between hosts it is
            what remains without RDMA: set that up, or point UCX_NET_DEVICES at the fastest
            interface and drop this rule.

      - alert: KvrelayVllmGenPrefills
        expr: |
          sum by (instance) (rate(vllm:prompt_tokens_by_source_total{job=~"kvrelay.*",role="gen",source="local_compute"}[5m]))
            / sum by (instance) (rate(vllm:prompt_tokens_by_source_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gen at {{ $labels.instance }} computes {{ $value | humanizePercentage }} of its prompts itself"
          description: >-
            Answers are right, but its prefills slow its streams, and ctx's work is lost. Either its
            loads fail under kv_load_failure_policy recompute, or its chat template differs from
            ctx's, or most requests are of a kind that is not handed off (see docs/vllm.md).

  - name: kvrelay-capacity
    rules:
      - alert: KvrelayOverloaded
        expr: |
          rate(kvrelay_coordinator_refused_total[5m]) > 0
            or rate(kvrelay_coordinator_requests_total{outcome="overloaded"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers 429"
          description: >-
            Add workers of the role whose queue is long. If no queue is, the limit is the
            coordinator's own: raise max_concurrent_requests or num_workers. With tenants,
            GET /tenants shows whose requests are refused, perhaps at its own limit.

      - alert: KvrelayPoolFull
        # The second line is for a vLLM server with another connector, which has no side port.
        expr: |
          sum by (instance) (kvrelay_blocks{state=~"active|held"}) / on (instance) kvrelay_pool_blocks > 0.95
            or (vllm:kv_cache_usage_perc{job=~"kvrelay.*"} > 0.95 unless on (worker) kvrelay_pool_blocks)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.instance }} is {{ $value | humanizePercentage }} in use"
          description: >-
            Requests queue, and running ones are preempted. If the blocks are active, enlarge the
            pool or add workers of this role. If a ctx's are held, it is gen that cannot keep up.

      - alert: KvrelayPreempting
        expr: |
          rate(kvrelay_preemptions_total[5m]) > 0
            or rate(vllm:num_preemptions_total{job=~"kvrelay.*"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes blocks back from running requests"
          description: >-
            Its pool is too small for the requests that it runs at once, so some pause and are
            computed again. Enlarge the pool, lower max_batch_size, or add workers of this role.

      - alert: KvrelayLongQueue
        expr: |
          rate(kvrelay_queue_seconds_sum[5m]) / rate(kvrelay_queue_seconds_count[5m]) > 2
            or rate(vllm:request_queue_time_seconds_sum{job=~"kvrelay.*"}[5m])
              / rate(vllm:request_queue_time_seconds_count[5m]) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait {{ $value | humanizeDuration }} on average in the queue of {{ $labels.instance }}"
          description: >-
            If every worker of this role has a queue, add more of them: the coordinator's
            wanted_workers metric says how many. If this one alone has, look for a slow GPU, or for
            one long prefix that draws all requests to it.

      - alert: KvrelaySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (le) (rate(kvrelay_coordinator_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits {{ $value | humanizeDuration }} for its first token"
          description: >-
            The timelines on /dashboard show where the time goes. For ctx's queue or prefill, add
            ctx workers or route by cache. For gen's queue, add gen workers. For the transfer, check
            the link's transport, and try generation_first.

      - alert: KvrelayRoutingDegraded
        # Tokens are counted only for a role that is routed by cache.
        expr: |
          kvrelay_coordinator_index_degraded == 1
            and on (instance, role) kvrelay_coordinator_routed_tokens_total
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is picked by load, as its cache is not known"
          description: >-
            Answers are right, but prefixes are computed again. `kvrelay status` gives the reason.
            The index recovers by itself once the worker's events arrive whole, so look for a proxy
            that buffers /events, or a coordinator that is short of CPU.
