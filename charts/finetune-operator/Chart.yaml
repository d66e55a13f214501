apiVersion: v2
name: finetune-operator
description: Distributed fine-tuning on NVIDIA and AMD GPUs, from one short manifest
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
keywords: [fine-tuning, gpu, pytorch]
