# hack/cluster.sh puts its own folder in place of VOLUMES. Both workers see it at that same path, as a shared volume.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
  - role: worker
    extraMounts: [{hostPath: "VOLUMES", containerPath: "VOLUMES"}]
  - role: worker
    extraMounts: [{hostPath: "VOLUMES", containerPath: "VOLUMES"}]
kubeadmConfigPatches:
  - |
    kind: KubeletConfiguration
    nodeLeaseDurationSeconds: 12
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        node-monitor-grace-period: 20s
