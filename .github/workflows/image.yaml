name: Image

# Builds one image for each CPU architecture, and joins those that built under one tag. publish.yaml calls it.
on:
  workflow_call:
    inputs:
      repository: {type: string, required: true}
      version: {type: string, required: true}
      suffix: {type: string, required: true}
      file: {type: string, required: true}
      target: {type: string, required: true}
      arguments: {type: string, required: true}
      architectures: {type: string, required: true, description: A JSON list}
      large: {type: boolean, required: true, description: Whether the build needs a large runner}

env:
  IMAGE: ${{ inputs.repository }}:${{ inputs.version }}${{ inputs.suffix }}
  CACHE: ${{ inputs.repository }}:cache${{ inputs.suffix }}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(inputs.architectures) }}
    runs-on: >-
      ${{ inputs.large && vars[format('LARGE_RUNNER_{0}', matrix.arch)]
      || (matrix.arch == 'arm64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04') }}
    timeout-minutes: 1440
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
          file: ${{ inputs.file }}
          target: ${{ inputs.target }}
          build-args: |
            MAX_JOBS=${{ steps.size.outputs.jobs }}
            ${{ inputs.arguments }}
          push: true
          tags: ${{ env.IMAGE }}-${{ matrix.arch }}
          cache-from: type=registry,ref=${{ env.CACHE }}-${{ matrix.arch }}
          cache-to: type=registry,ref=${{ env.CACHE }}-${{ matrix.arch }},mode=max

  join:
    needs: build
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    env:
      ARCHITECTURES: ${{ join(fromJSON(inputs.architectures), ' ') }}
    steps:
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: |
          built=()
          for arch in $ARCHITECTURES; do
            if docker buildx imagetools inspect "$IMAGE-$arch"; then
              built+=("$IMAGE-$arch")
            else
              echo "::warning::$IMAGE was not built for $arch"
            fi
          done
          docker buildx imagetools create --tag "$IMAGE" "${built[@]}"
