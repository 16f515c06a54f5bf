# Copy this to .github/workflows/, and gate.sh to ci/. The runner needs benchfleet, and must reach the coordinator.
name: benchmark
on:
  pull_request:
    paths: [models/**]
permissions:
  contents: read
jobs:
  gate:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - run: ci/gate.sh release models/model.onnx
        env:
          BENCHFLEET_LOGIN: ${{ secrets.BENCHFLEET_LOGIN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verdict
          path: verdict.*
