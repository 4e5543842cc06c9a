# Each route, and what it answers to a caller without a key: 401 if it exists and is guarded.
coordinator:
  POST /v1/completions: 401
  POST /v1/chat/completions: 401
  GET /v1/models: 401
  GET /health: 200
  HEAD /health: 200
  GET /live: 200
  GET /metrics: 401
  GET /cluster_info: 401
  GET /perf_metrics: 401
  GET /dashboard: 200
  GET /faults: 401
  POST /faults: 401
  DELETE /faults: 401
worker:
  POST /v1/completions: 401
  POST /v1/chat/completions: 401
  GET /v1/models: 401
  GET /health: 200
  HEAD /health: 200
  GET /live: 200
  GET /metrics: 401
  GET /faults: 401
  POST /faults: 401
  DELETE /faults: 401
  GET /stats: 401
  GET /transfers: 401
  DELETE /transfers/some-id: 401
  POST /drain: 401
  DELETE /drain: 401
  GET /events: 401
  POST /kv_cache_events: 401
  POST /reset_prefix_cache: 401
