name: Publish

# A tag such as v0.2.0 publishes every image and the chart to this repository's owner on ghcr.io.
# None of them waits for another, so a build that fails or runs out of time holds nothing else back.
# flash-attn does not compile within a standard runner's time, memory or disk: name larger runners in
# the repository variables LARGE_RUNNER_AMD64 and LARGE_RUNNER_ARM64. They need no GPU.
on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" pyproject.toml || { echo "::error::The tag differs from pyproject.toml"; exit 1; }
          printf 'version=%s\nregistry=ghcr.io/%s\n' "$version" "${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  image:
    needs: release
    strategy:
      fail-fast: false
      matrix:
        include:
          - {image: finetune-operator, suffix: "", file: operator/Dockerfile}
          - {suffix: -cpu, file: trainer_image/Dockerfile.cpu}
          - {suffix: -cuda12, file: trainer_image/Dockerfile.cuda, arguments: CUDA=12, large: true}
          - {suffix: -cuda13, file: trainer_image/Dockerfile.cuda, arguments: CUDA=13, large: true}
          - {suffix: -rocm, file: trainer_image/Dockerfile.rocm, architectures: '["amd64"]', large: true}
          - {suffix: -cuda12-vllm, file: trainer_image/Dockerfile.cuda, arguments: CUDA=12, target: vllm, large: true}
          - {suffix: -cuda13-vllm, file: trainer_image/Dockerfile.cuda, arguments: CUDA=13, target: vllm, large: true}
          - {suffix: -rocm-vllm, file: trainer_image/Dockerfile.rocm, architectures: '["amd64"]', target: vllm, large: true}
          - {suffix: -cuda12-quick, file: trainer_image/Dockerfile.cuda, arguments: CUDA=12, target: quick}
          - {suffix: -cuda13-quick, file: trainer_image/Dockerfile.cuda, arguments: CUDA=13, target: quick}
          - {suffix: -rocm-quick, file: trainer_image/Dockerfile.rocm, architectures: '["amd64"]', target: quick, large: true}
    uses: ./.github/workflows/image.yaml
    with:
      repository: ${{ needs.release.outputs.registry }}/${{ matrix.image || 'finetune-trainer' }}
      version: ${{ needs.release.outputs.version }}
      suffix: ${{ matrix.suffix }}
      file: ${{ matrix.file }}
      target: ${{ matrix.target || '' }}
      arguments: ${{ matrix.arguments || '' }}
      architectures: ${{ matrix.architectures || '["amd64", "arm64"]' }}
      large: ${{ matrix.large || false }}

  chart:
    needs: release
    runs-on: ubuntu-24.04
    env:
      REGISTRY: ${{ needs.release.outputs.registry }}
      VERSION: ${{ needs.release.outputs.version }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push the chart, pointing at these images
        run: |
          yq --inplace '.images.registry = strenv(REGISTRY)' charts/finetune-operator/values.yaml
          helm package charts/finetune-operator
          helm push "finetune-operator-$VERSION.tgz" "oci://$REGISTRY/charts"
