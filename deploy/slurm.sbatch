#!/usr/bin/env bash
# A cluster as one Slurm job. Each task is a worker, and the coordinator runs on the first node.
#   sbatch --ntasks=6 --gpus-per-task=1 deploy/slurm.sbatch cluster.yaml 2
# makes the first 2 tasks ctx workers, and the other 4 gen workers. Submit it from a folder that all
# nodes share, with kvrelay's environment active. `scancel --batch --signal=TERM JOB` drains it.
#SBATCH --job-name=kvrelay
#SBATCH --signal=B:TERM@180
set -euo pipefail

if (($# != 2)) || [[ ! $2 =~ ^[1-9][0-9]*$ ]] || (($2 >= ${SLURM_NTASKS:-1})); then
  echo "usage: sbatch --ntasks=N slurm.sbatch FILE CTX_WORKERS, with 0 < CTX_WORKERS < N" >&2
  exit 2
fi
export CTX_WORKERS=$2 CONFIG=$PWD/kvrelay-$SLURM_JOB_ID.yaml
# The coordinator takes PORT. Task N takes PORT+1+2N, and the next one as vLLM's side port.
export PORT=${PORT:-8000}
draw() { head -c 24 /dev/urandom | base64; }
export KVRELAY_CLUSTER_SECRET=${KVRELAY_CLUSTER_SECRET:-$(draw)}
if [[ -z ${KVRELAY_API_KEY:-} ]]; then
  # Not in the job's output, which others can often read.
  key_file=$PWD/kvrelay-$SLURM_JOB_ID.key
  KVRELAY_API_KEY=$(draw)
  export KVRELAY_API_KEY
  install -m 600 /dev/stdin "$key_file" <<<"$KVRELAY_API_KEY"
  echo "kvrelay: the API key is in $key_file"
fi
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # Slurm 22.05 does not pass it on

# shellcheck disable=SC2016  # each task expands it
hosts=$(srun bash -c 'echo "$SLURM_PROCID $SLURMD_NODENAME"' | sort -n | cut -d' ' -f2)
python3 - "$1" "$hosts" >"$CONFIG" <<'PYTHON'
import os, sys
import msgspec, yaml
from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError

port, split = int(os.environ["PORT"]), int(os.environ["CTX_WORKERS"])
try:
    config = load_config(sys.argv[1], {"hostname": "0.0.0.0", "port": port})
except ConfigError as error:
    sys.exit(f"kvrelay: error: {error}")
tasks = [(host, port + 1 + 2 * task) for task, host in enumerate(sys.argv[2].split())]
for role, own in ("ctx", tasks[:split]), ("gen", tasks[split:]):
    section = config.section(role)
    section.urls = [f"{host}:{port}" for host, port in own]
    section.admin_urls = [f"{host}:{port + 1}" for host, port in own if section.loads_connector]
for process in config, config.context_servers, config.generation_servers:
    process.internal_request_auth_key = None  # others may read this file, and the job has a secret
yaml.safe_dump(msgspec.to_builtins(config), sys.stdout)
PYTHON

# shellcheck disable=SC2016
srun --label --kill-on-bad-exit bash -c '
  if ((SLURM_PROCID < CTX_WORKERS)); then role=ctx; else role=gen; fi
  exec kvrelay $role --config "$CONFIG" --port $((PORT + 1 + 2 * SLURM_PROCID)) \
    --advertised-host "$SLURMD_NODENAME"' &
kvrelay coordinator --config "$CONFIG" &
coordinator=$!
if grep -q '^tls:$' "$CONFIG"; then scheme=https; else scheme=http; fi
echo "kvrelay: the endpoint will be $scheme://$SLURMD_NODENAME:$PORT/v1"

# Once the coordinator has drained, the workers hold no request, and may end with the job.
trap 'kill -TERM $coordinator; wait $coordinator; exit' TERM
wait -n
