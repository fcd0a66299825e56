# Copy to .github/workflows/, and set AEE_SOURCE and AEE_COMMIT.
name: aee
on: pull_request
permissions:
  contents: read
env:
  AEE_SOURCE: https://forge.example/aee
  AEE_COMMIT: "0000000000000000000000000000000000000000"
jobs:
  policy:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: cache
        uses: actions/cache@v4
        with:
          path: ~/.cargo/bin/aeepc
          key: aeepc-${{ runner.arch }}-${{ env.AEE_COMMIT }}
      - name: Install
        if: steps.cache.outputs.cache-hit != 'true'
        working-directory: /
        run: cargo install --locked --git "$AEE_SOURCE" --rev "$AEE_COMMIT" --bin aeepc aee
      - name: Check
        run: |
          aeepc check --strict --format github policy.aee
          aeepc fmt --check policy.aee
      # The whole of the base is checked out, since the policy may `use` other files.
      - name: Fail if the change permits more
        run: |
          git worktree add --quiet --detach "$RUNNER_TEMP/base" HEAD^1
          old=$RUNNER_TEMP/base/policy.aee
          [ -f "$old" ] || old=std.agent
          aeepc diff --format github "$old" policy.aee
