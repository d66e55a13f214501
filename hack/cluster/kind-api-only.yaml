# A control plane alone, on which nodes that are only API objects keep the status they were given.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        controllers: "*,bootstrapsigner,tokencleaner,-node-lifecycle-controller,-taint-eviction-controller,-ttl-controller"
