# Each command, and its flags.
kvrelay: [--version]
kvrelay up: [--config, -c, --model, --ctx, --gen, --port, --host, --device]
kvrelay ctx: [--config, -c, --port, --host, --model, --device, --allow-insecure-bind]
kvrelay gen: [--config, -c, --port, --host, --model, --device, --allow-insecure-bind]
kvrelay coordinator: [--config, -c, --port, --host, --model, --allow-insecure-bind]
kvrelay status: [--url, --config, -c, --watch, -w, --json]
kvrelay doctor: [--config, -c, --json]
kvrelay demo: [--model, --device, --prompt, --tiny]
kvrelay chaos: [--config, -c, --url, --requests, --seed, --rate, --kinds, --concurrency, --style, --ctx,
  --gen, --model, --device, --margin, --min-success, --patience, --json]
kvrelay bench: []
kvrelay bench transfer: [--device, --total-mib, --piece-kib, --transfers, --sweep, --no-sweep, --mapped,
  --no-mapped, --nixl-threads, --repeats, --plot, --json]
kvrelay bench kernels: [--device, --total-mib, --repeats, --json]
kvrelay bench decode: [--model, --device, --batch, --context, --steps, --graphs, --no-graphs, --json]
kvrelay bench serve: [--config, -c, --url, --model, --device, --requests, --concurrency, --rate, --input-tokens,
  --output-tokens, --extensions, --no-extensions, --json]
kvrelay bench router: [--workers, --capacity-tokens, --load, --trtllm-block-tokens, --plot, --json]
kvrelay bench index: [--workers, --blocks, --prompt-blocks, --peer, --no-peer, --json]
kvrelay bench coordinator: [--vllm-router, --seconds, --streams, --workers, --json]
