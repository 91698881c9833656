name: Free the disk
description: Removes a hosted runner's SDKs. It promises only 14 GB, and vLLM with torch needs more.
runs:
  using: composite
  steps:
    - if: runner.environment == 'github-hosted'
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup \
          /opt/hostedtoolcache/CodeQL
        docker image prune --all --force
        df -h /
      shell: bash
