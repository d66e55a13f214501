#!/usr/bin/env bash
# One node of the namespace cluster: containerd and a kubelet. As the first process of the node's
# own PID namespace, it takes every pod with it when killed. Starting it again is a reboot.
source "$(dirname "$0")/../common.sh"

name=$1
number=${name#node-}
home=$STATE/$name
subnet=${BRIDGE_ADDRESS%.*}

isolate_from_host() {
  local folder setting
  hostname "$name"
  mount --make-rshared /
  for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$folder"; done
  # The kubelet would change these for the whole machine. It gets files that already agree with it.
  for folder in /proc/sys/kernel /proc/sys/vm; do mount --bind -o ro "$folder" "$folder"; done
  for setting in kernel/panic:10 kernel/panic_on_oops:1 vm/overcommit_memory:1 vm/panic_on_oom:0 \
    kernel/keys/root_maxkeys:1000000 kernel/keys/root_maxbytes:25000000; do
    [[ -e /proc/sys/${setting%:*} ]] || continue
    echo "${setting#*:}" >"/run/${setting//\//.}"
    mount --bind "/run/${setting//\//.}" "/proc/sys/${setting%:*}"
  done
}

configure_network() {
  cat >"$home/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods",
  "ipam": {
    "type": "host-local", "dataDir": "$home/addresses",
    "ranges": [[{"subnet": "$subnet.0/24", "gateway": "$BRIDGE_ADDRESS",
                 "rangeStart": "$subnet.$((number * 100 - 90))", "rangeEnd": "$subnet.$((number * 100 + 9))"}]],
    "routes": [{"dst": "$API_ADDRESS/32", "gw": "$BRIDGE_ADDRESS"}]
  }
}]}
END
}

configure_containerd() {
  cat >"$home/containerd.toml" <<END
version = 2
root = "$STATE/containerd/$name"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$(<"$STATE/pause-image")"
disable_apparmor = true
disable_cgroup = true  # containers stay under the caller's cgroup, so limits are not enforced
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$FINETUNE_CACHE/tools/lib/cni"
conf_dir = "$home/cni"
END
}

configure_kubelet() {
  cat >"$home/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The nodes share one network namespace.
port: $((10250 + number))
healthzPort: 0
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [$BRIDGE_ADDRESS]
clusterDomain: cluster.local
resolvConf: ""
nodeLeaseDurationSeconds: 12
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: $home/flex
# The host is not this kubelet's to manage.
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
evictionHard: {nodefs.available: 100Mi}
imageGCHighThresholdPercent: 100
# A race makes the kubelet resize a pod that has only just started, and without cgroups for pods it then crashes.
featureGates: {InPlacePodVerticalScaling: false}
END
}

mkdir -p "$home/cni"
isolate_from_host
configure_network
configure_containerd
configure_kubelet
containerd --config "$home/containerd.toml" &
await 120 ctr version
kubelet --config "$home/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "$BRIDGE_ADDRESS" \
  --root-dir "$home/kubelet" --cert-dir "$home/pki" &
wait -n
