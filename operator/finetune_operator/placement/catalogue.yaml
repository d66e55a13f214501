# The GPUs that the planner knows. The chart value gpus.catalogue adds entries of the same shape, which win over these.
#
# aliases:          a product name matches when it holds every word of one alias; the name itself when there are none.
#                   The longest match wins, so a plain entry describes the smallest variant of its model.
# memoryGiB:        what the driver reports. A node's own memory label overrules it.
# tflops:           the dense 16-bit peak, for ranking pools and layouts, and for MFU.
# linkGBps:         what one GPU can send to the others of its node, over NVLink or Infinity Fabric; PCIe when absent.
# cpu:              the host's architecture, for a declared pool whose labels do not give it.
# deviceIds:        AMD's PCI ids, virtual functions included.
# computeUnits:     of a whole AMD GPU; a node that reports fewer is partitioned.
# instanceFamilies: AWS instance types up to the dot, for nodes with no GPU label.

- {name: V100, architecture: sm_70, memoryGiB: 16, tflops: 125, linkGBps: 150, instanceFamilies: [p3]}
- {name: V100, architecture: sm_70, memoryGiB: 32, tflops: 125, linkGBps: 150, aliases: [V100 32GB, V100S], instanceFamilies: [p3dn]}
- {name: T4, architecture: sm_75, memoryGiB: 15, tflops: 65, instanceFamilies: [g4dn]}
- {name: T4G, architecture: sm_75, memoryGiB: 15, tflops: 65, cpu: arm64, instanceFamilies: [g5g]}
- {name: A10, architecture: sm_86, memoryGiB: 22.3, tflops: 125}
- {name: A10G, architecture: sm_86, memoryGiB: 22.3, tflops: 70, instanceFamilies: [g5]}
- {name: A30, architecture: sm_80, memoryGiB: 24, tflops: 165}
- {name: A40, architecture: sm_86, memoryGiB: 44.7, tflops: 150}
- name: A100
  architecture: sm_80
  memoryGiB: 39.5
  tflops: 312
  linkGBps: 300
  aliases: [A100, ND96asr v4]
  instanceFamilies: [p4d]
- name: A100
  architecture: sm_80
  memoryGiB: 79.2
  tflops: 312
  linkGBps: 300
  aliases: [A100 80GB, Standard A100 v4]  # The second is how Azure's sizes are spelled.
  instanceFamilies: [p4de]
- {name: A100, architecture: sm_80, memoryGiB: 39.5, tflops: 312, aliases: [A100 PCIe]}
- {name: A100, architecture: sm_80, memoryGiB: 79.2, tflops: 312, aliases: [A100 80GB PCIe]}
- {name: RTX-A6000, architecture: sm_86, memoryGiB: 47.5, tflops: 155}
- {name: RTX-3090, architecture: sm_86, memoryGiB: 24, tflops: 71}
- {name: L4, architecture: sm_89, memoryGiB: 22.3, tflops: 121, instanceFamilies: [g6, gr6]}
- {name: L40, architecture: sm_89, memoryGiB: 44.7, tflops: 181}
- {name: L40S, architecture: sm_89, memoryGiB: 44.7, tflops: 362, instanceFamilies: [g6e]}
- {name: RTX-4090, architecture: sm_89, memoryGiB: 23.9, tflops: 165}
- {name: H100, architecture: sm_90, memoryGiB: 79.6, tflops: 989, linkGBps: 450, instanceFamilies: [p5]}
- {name: H100, architecture: sm_90, memoryGiB: 79.6, tflops: 756, aliases: [H100 PCIe]}
- {name: H100, architecture: sm_90, memoryGiB: 93.5, tflops: 835, aliases: [H100 NVL]}
- {name: H200, architecture: sm_90, memoryGiB: 140, tflops: 989, linkGBps: 450, instanceFamilies: [p5e, p5en]}
- {name: H200, architecture: sm_90, memoryGiB: 140, tflops: 836, aliases: [H200 NVL]}
- {name: GH200, architecture: sm_90, memoryGiB: 95.5, tflops: 989, cpu: arm64}
- {name: H20, architecture: sm_90, memoryGiB: 95.5, tflops: 148, linkGBps: 450}
- {name: B200, architecture: sm_100, memoryGiB: 179, tflops: 2250, linkGBps: 900, instanceFamilies: [p6-b200]}
- {name: GB200, architecture: sm_100, memoryGiB: 185, tflops: 2500, linkGBps: 900, cpu: arm64, instanceFamilies: [p6e-gb200]}
- {name: B300, architecture: sm_103, memoryGiB: 268, tflops: 2250, linkGBps: 900, instanceFamilies: [p6-b300]}
- {name: GB300, architecture: sm_103, memoryGiB: 268, tflops: 2500, linkGBps: 900, cpu: arm64}
- {name: RTX-5090, architecture: sm_120, memoryGiB: 31.8, tflops: 209}
- {name: RTX-PRO-6000, architecture: sm_120, memoryGiB: 95.5, instanceFamilies: [g7e]}

- {name: MI100, architecture: gfx908, memoryGiB: 32, tflops: 92, computeUnits: 120, deviceIds: ["738c", "738e"]}
- {name: MI210, architecture: gfx90a, memoryGiB: 64, tflops: 181, computeUnits: 104, deviceIds: ["740f", "7410"]}
- name: MI250X  # Each die is one GPU. MI250 has the same ids, and the fewer compute units.
  architecture: gfx90a
  memoryGiB: 64
  tflops: 191
  linkGBps: 100
  computeUnits: 104
  aliases: [MI250X, MI250]
  deviceIds: ["7408", "740c"]
- {name: MI300A, architecture: gfx942, memoryGiB: 128, tflops: 980, computeUnits: 228, deviceIds: ["74a0"]}
- name: MI300X
  architecture: gfx942
  memoryGiB: 191
  tflops: 1307
  linkGBps: 448
  computeUnits: 304
  deviceIds: ["74a1", "74a9", "74b5", "74bd"]
- {name: MI308X, architecture: gfx942, memoryGiB: 191, deviceIds: ["74a2", "74a8", "74b6", "74bc"]}
- name: MI325X
  architecture: gfx942
  memoryGiB: 255
  tflops: 1307
  linkGBps: 448
  computeUnits: 304
  aliases: [MI325X, MI325]
  deviceIds: ["74a5", "74b9"]
- name: MI350X
  architecture: gfx950
  memoryGiB: 287
  tflops: 2300
  linkGBps: 538
  computeUnits: 256
  aliases: [MI350X, MI350]
  deviceIds: ["75a0", "75b0"]
- name: MI355X
  architecture: gfx950
  memoryGiB: 287
  tflops: 2500
  linkGBps: 538
  computeUnits: 256
  aliases: [MI355X, MI355]
  deviceIds: ["75a3", "75b3"]
- {name: RX-7900, architecture: gfx1100, memoryGiB: 16, deviceIds: ["744c"]}
- {name: W7800, architecture: gfx1100, memoryGiB: 30, deviceIds: ["7449", "745e"]}
- {name: W7900, architecture: gfx1100, memoryGiB: 45, deviceIds: ["7448", "744a", "744b"]}
- {name: V710, architecture: gfx1101, memoryGiB: 24, deviceIds: ["7460", "7461"]}
- {name: RX-9060, architecture: gfx1200, memoryGiB: 8, deviceIds: ["7590"]}
- {name: RX-9070, architecture: gfx1201, memoryGiB: 16, deviceIds: ["7550"]}
- {name: R9700, architecture: gfx1201, memoryGiB: 32, deviceIds: ["7551"]}
