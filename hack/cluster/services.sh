#!/usr/bin/env bash
# Becomes one named service of the namespace cluster. Runs inside it, in its state folder.
source "$(dirname "$0")/../common.sh"

CLIENT=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)

controllers() {
  exec kube-controller-manager "${CLIENT[@]}" --root-ca-file api.crt --service-account-private-key-file accounts.key \
    --flex-volume-plugin-dir "$STATE/flex" "$@"
}

case $1 in
  etcd)
    exec etcd --data-dir etcd --unsafe-no-fsync --logger zap --log-level warn
    ;;
  api)
    # The owner-reference plugin is on in OpenShift; the cost estimate needs a newer etcd.
    exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address "$BRIDGE_ADDRESS" \
      --service-cluster-ip-range "${API_ADDRESS%.*}.0/20" --tls-cert-file api.crt --tls-private-key-file api.key \
      --token-auth-file tokens.csv --authorization-mode RBAC --kubelet-preferred-address-types InternalIP \
      --service-account-issuer https://kubernetes.default.svc \
      --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
      --enable-admission-plugins OwnerReferencesPermissionEnforcement --feature-gates SizeBasedListCostEstimate=false
    ;;
  controllers)
    # A shorter wait than usual for a silent node, to keep fault tests short.
    controllers --node-monitor-grace-period 20s
    ;;
  controllers-without-nodes)
    # Nodes that are only API objects keep the status they were given.
    controllers --controllers '*,-node-lifecycle-controller,-taint-eviction-controller,-ttl-controller'
    ;;
  scheduler)
    exec kube-scheduler "${CLIENT[@]}"
    ;;
  dns)
    cat >Corefile <<END
. {
  bind $BRIDGE_ADDRESS
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig $KUBECONFIG local
  }
}
END
    exec coredns -conf Corefile
    ;;
  registry)
    cat >registry.yaml <<END
version: 0.1
log: {level: warn, accesslog: {disabled: true}}
http: {addr: "127.0.0.1:5000"}
storage: {filesystem: {rootdirectory: "$FINETUNE_CACHE/registry"}}
END
    exec docker-registry serve registry.yaml
    ;;
  node-*)
    exec unshare --mount --pid --uts --fork --kill-child --mount-proc "$REPO/hack/cluster/node.sh" "$1"
    ;;
  *) die "no such service: $1" ;;
esac
