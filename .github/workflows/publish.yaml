name: Publish

# A tag such as v0.1.0 publishes every image and the chart to this repository's owner on ghcr.io.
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

  build:
    needs: release
    strategy:
      fail-fast: false
      matrix:
        arch: [amd64, arm64]
        flavour: [operator, cpu, cuda12, cuda13, rocm]
        exclude:
          - {arch: arm64, flavour: rocm}
        include:
          - {arch: amd64, runner: ubuntu-24.04, large-runner: LARGE_RUNNER_AMD64}
          - {arch: arm64, runner: ubuntu-24.04-arm, large-runner: LARGE_RUNNER_ARM64}
          - {flavour: operator, image: finetune-operator, suffix: "", file: operator/Dockerfile}
          - {flavour: cpu, image: finetune-trainer, suffix: -cpu, file: trainer_image/Dockerfile.cpu}
          - {flavour: cuda12, image: finetune-trainer, suffix: -cuda12, file: trainer_image/Dockerfile.cuda, large: true, arguments: CUDA=12}
          - {flavour: cuda13, image: finetune-trainer, suffix: -cuda13, file: trainer_image/Dockerfile.cuda, large: true, arguments: CUDA=13}
          - {flavour: rocm, image: finetune-trainer, suffix: -rocm, file: trainer_image/Dockerfile.rocm, large: true}
    runs-on: ${{ matrix.large && vars[matrix.large-runner] || matrix.runner }}
    timeout-minutes: 1440
    env:
      IMAGE: ${{ needs.release.outputs.registry }}/${{ matrix.image }}
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - id: size
        run: awk '/MemTotal/ { print "jobs=" int($2 / 9000000) }' /proc/meminfo >>"$GITHUB_OUTPUT"
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: ${{ matrix.file }}
          build-args: |
            MAX_JOBS=${{ steps.size.outputs.jobs }}
            ${{ matrix.arguments }}
          push: true
          tags: ${{ env.IMAGE }}:${{ needs.release.outputs.version }}${{ matrix.suffix }}-${{ matrix.arch }}
          cache-from: type=registry,ref=${{ env.IMAGE }}:cache${{ matrix.suffix }}-${{ matrix.arch }}
          cache-to: type=registry,ref=${{ env.IMAGE }}:cache${{ matrix.suffix }}-${{ matrix.arch }},mode=max

  publish:
    needs: [release, build]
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
      - name: Join the architectures under one tag
        run: |
          for image in "finetune-operator:$VERSION" "finetune-trainer:$VERSION"-{cpu,cuda12,cuda13}; do
            docker buildx imagetools create --tag "$REGISTRY/$image" "$REGISTRY/$image"-{amd64,arm64}
          done
          docker buildx imagetools create --tag "$REGISTRY/finetune-trainer:$VERSION-rocm"{,-amd64}
      - name: Push the chart, pointing at these images
        run: |
          yq --inplace '.images.registry = strenv(REGISTRY)' charts/finetune-operator/values.yaml
          helm package charts/finetune-operator
          helm push "finetune-operator-$VERSION.tgz" "oci://$REGISTRY/charts"
