# Exports your checkpoint on a GPU runner, and fails unless its TensorRT engines match PyTorch.
# Copy this file to .github/workflows/, and set two repository variables:
#   COSYEXPORT  where pip finds cosyexport: git+https://...@COMMIT, or a wheel's URL
#   CHECKPOINT  a Hugging Face id, or a folder on the runner
# A private checkpoint also needs the secret HF_TOKEN.
name: Parity

# Not on pull requests: a fork's code must not reach your own runner.
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      checkpoint:
        description: A Hugging Face id or a folder, in place of the variable CHECKPOINT

permissions:
  contents: read

jobs:
  parity:
    # A verdict holds for one GPU and TensorRT version: use the card that you deploy on.
    runs-on: [self-hosted, linux]
    timeout-minutes: 90
    env:
      CHECKPOINT: ${{ inputs.checkpoint || vars.CHECKPOINT }}
    steps:
      # This also clears the last run's bundle away.
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # In a new environment: a self-hosted runner keeps its packages, and pip would keep the last run's cosyexport.
      - name: Install cosyexport
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "cosyexport[tensorrt] @ ${COSYEXPORT:?Set the repository variable COSYEXPORT}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
        env:
          COSYEXPORT: ${{ vars.COSYEXPORT }}

      # Add --cases meta.lst to check it on your own speech and text.
      - name: Export, build and verify
        id: gate
        run: cosyexport all "${CHECKPOINT:?Set the repository variable CHECKPOINT}" -o bundle --require tensorrt
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}

      - name: Find the first block that diverges
        if: ${{ failure() && steps.gate.outcome == 'failure' && hashFiles('bundle/reports/parity.json') != '' }}
        run: cosyexport verify bundle --require tensorrt --explain

      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('bundle/reports/parity.md') != '' }}
        run: cat bundle/reports/parity.md >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: parity
          path: bundle/reports/
          if-no-files-found: ignore
