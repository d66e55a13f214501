"""The line with which a speed benchmark says what it ran on."""

import os

import torch

from finetune_trainer.kernels.cpu.onednn import onednn_is_faster


def describe_processor():
    """Virtual machines often give only the family's name, so this adds the features that decide a matmul's speed."""
    cpu = torch.cpu.get_capabilities()
    features = f"{'with' if cpu.get('avx512_f') else 'without'} AVX-512, {len(os.sched_getaffinity(0))} cores"
    matmuls = "oneDNN's" if onednn_is_faster() else "torch's default"
    gpu = f"; GPU: {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"Processor: {cpu.get('cpu_name', 'unknown')} {features}, {matmuls} fp32 matmuls for both trainers{gpu}"
