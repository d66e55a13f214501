# shellcheck shell=bash
# The cluster driver for machines without Docker. Everything lives in one network, mount and PID
# namespace with no route out, so ending that namespace's first process removes every trace.

# shellcheck disable=SC2034  # read by cluster.sh
BUILDER=buildah
NODES=(node-1 node-2)
export BRIDGE_ADDRESS=10.244.0.1 API_ADDRESS=10.96.0.1

driver_check() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "without Docker and kind, a cluster needs Linux on x86-64"
  ((EUID == 0)) || die "without Docker and kind, a cluster needs root"
  unshare --net --mount --pid --fork true || die "this machine does not allow new namespaces"
  "$REPO/hack/tools.sh" namespaces
}

# The host's id for the namespace's first process. Its command line guards against a reused id.
init_pid() {
  local holder pid
  holder=$(cat "$STATE/holder.pid" 2>/dev/null) || return 1
  pid=$(pgrep --parent "$holder") || return 1
  grep -qzxF "$STATE" "/proc/$pid/cmdline" && echo "$pid"
}

driver_running() { init_pid >/dev/null; }

driver_exec() { nsenter --target "$(init_pid)" --net -- "$@"; }

inside() { nsenter --target "$(init_pid)" --net --mount --pid --uts --wd -- "$@"; }

start_service() {
  # shellcheck disable=SC2016  # expanded by the inner shell
  inside setsid --fork bash -c 'echo $$ >"$1.pid"; exec "$0" "$1"' "$REPO/hack/cluster/services.sh" "$1" \
    </dev/null >>"$STATE/$1.log" 2>&1
}

kill_service() {
  [[ -f $STATE/$1.pid ]] || die "$1 is not running"
  local pid
  pid=$(<"$STATE/$1.pid")
  inside kill -KILL "$pid"
  await 60 inside test ! -e "/proc/$pid"
  rm "$STATE/$1.pid"
}

create_network() {
  driver_exec ip -batch - <<END
link set lo up
link add pods address 02:00:0a:f4:00:01 type bridge
link set pods up
address add $BRIDGE_ADDRESS/24 dev pods
address add $API_ADDRESS/32 dev pods
END
}

create_credentials() (
  umask 077
  local token
  token=$(openssl rand -hex 24)
  echo "$token,admin,admin,system:masters" >"$STATE/tokens.csv"
  openssl ecparam -genkey -name prime256v1 -noout -out "$STATE/accounts.key"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365 -subj /CN=kubernetes \
    -addext "subjectAltName=IP:$API_ADDRESS,DNS:kubernetes.default.svc" \
    -addext "keyUsage=digitalSignature,keyCertSign" -keyout "$STATE/api.key" -out "$STATE/api.crt" 2>/dev/null
  cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: admin}}]
clusters: [{name: local, cluster: {server: "https://$API_ADDRESS", certificate-authority-data: $(base64 -w0 "$STATE/api.crt")}}]
users: [{name: admin, user: {token: "$token"}}]
END
)

driver_up() {
  # The first process only reaps orphans.
  (cd "$STATE" && exec setsid unshare --net --mount --pid --uts --fork --kill-child --mount-proc \
    bash -c 'sleep infinity & wait' "$STATE") </dev/null >"$STATE/init.log" 2>&1 &
  echo $! >"$STATE/holder.pid"
  await 30 driver_running
  create_network
  create_credentials
  start_service etcd
  driver_start_api
  if [[ ${1:-} == --api-only ]]; then
    start_service controllers-without-nodes
  else
    start_service controllers
    start_nodes
  fi
}

start_nodes() {
  local node
  start_service dns
  start_service registry
  await 60 driver_exec bash -c '</dev/tcp/127.0.0.1/5000'
  PAUSE_IMAGE=$("$REPO/hack/images.sh" buildah pause)
  driver_load "$PAUSE_IMAGE"
  echo "$PAUSE_IMAGE" >"$STATE/pause-image"
  keep_images_in_memory
  for node in "${NODES[@]}"; do driver_start_node "$node"; done
  await 180 driver_exec kubectl wait --for=condition=Ready --timeout=0 "${NODES[@]/#/node/}"
}

# Writing and deleting a node's 3 GB of small files takes minutes on a slow disk.
keep_images_in_memory() {
  mkdir -p "$STATE/containerd"
  (($(awk '/^MemTotal/ {print $2}' /proc/meminfo) > 20 * 2 ** 20)) || return 0
  inside mount -t tmpfs tmpfs "$STATE/containerd"
}

# Unpacking the trainer image takes most of a minute, so one node does it and the others get hard links to its files.
# The image is unpacked under another name, so that the kubelets still pull it. This reboots the nodes.
driver_unpack() {
  local node first=${NODES[0]} alias=$1-unpacked
  "$REPO/hack/images.sh" buildah tag "$1" "$alias"
  driver_load "$alias"
  inside nsenter --target "$(<"$STATE/$first.pid")" --mount -- \
    ctr --namespace k8s.io images pull --plain-http "$alias" >/dev/null
  for node in "${NODES[@]}"; do driver_kill_node "$node"; done
  await 60 containerd_has_ended
  for node in "${NODES[@]:1}"; do
    inside rm -r "$STATE/containerd/$node"
    inside cp --archive --link "$STATE/containerd/$first" "$STATE/containerd/$node"
    # Layers never change, but containerd writes to its databases, so each node needs its own copy of those.
    # shellcheck disable=SC2016  # expanded by the inner shell
    inside find "$STATE/containerd/$node" -maxdepth 2 -name '*.db' -exec sh -ec 'cp "$0" "$0.new"; mv "$0.new" "$0"' {} \;
  done
  for node in "${NODES[@]}"; do driver_start_node "$node"; done
}

containerd_has_ended() { ! inside pgrep --exact --runstates R,S,D containerd; }

driver_down() {
  local pid
  if pid=$(init_pid); then
    kill -KILL "$pid"
    # The first process is reaped only after all the others. Until then their cgroups and files are still in use.
    await 120 test ! -e "/proc/$pid"
  fi
  remove_cgroups
}

# Containers that die with their node leave their empty cgroups, which are named by container id.
remove_cgroups() {
  local logs=("$STATE"/node-*.log)
  [[ -f ${logs[0]} ]] || return 0
  find /sys/fs/cgroup -depth -type d 2>/dev/null |
    grep -Ff <(grep -ohE '\b[0-9a-f]{64}\b' "${logs[@]}" | sort -u) | xargs -r rmdir || true
}

driver_load() {
  local image
  for image in "$@"; do driver_exec "$REPO/hack/images.sh" buildah push "$image"; done
}

# The cluster's PID namespace holds the processes of every node.
driver_on_node() { inside "${@:2}"; }

driver_kill_node() { kill_service "$1"; }

driver_start_node() {
  [[ " ${NODES[*]} " == *" $1 "* ]] || die "no such node: $1"
  [[ -f $STATE/$1.pid ]] || start_service "$1"
}

# Signals a process of the cluster and then, generation by generation, all that descend from it.
signal_tree() {
  local generation=$2
  while [[ -n $generation ]]; do
    # shellcheck disable=SC2086  # a list of ids, some of which may just have exited
    inside kill "-$1" ${generation//,/ } 2>/dev/null || true
    generation=$(inside pgrep --delimiter , --parent "$generation") || break
  done
}

driver_freeze_node() { signal_tree STOP "$(<"$STATE/$1.pid")"; }

driver_thaw_node() { signal_tree CONT "$(<"$STATE/$1.pid")"; }

driver_kill_api() { kill_service api; }

driver_start_api() {
  [[ -f $STATE/api.pid ]] || start_service api
  await 180 driver_exec kubectl get --raw /readyz
  # After an outage the scheduler's watches return one by one. A pod that it tries meanwhile can wait five minutes.
  [[ ! -f $STATE/scheduler.pid ]] || kill_service scheduler
  start_service scheduler
}
