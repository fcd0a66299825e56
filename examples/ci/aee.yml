# Copy to .github/workflows/. In `uses`, name the repository that has aee's Action, and the commit to trust.
name: aee
on: pull_request
permissions:
  contents: read
jobs:
  policy:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - name: Check
        uses: acme/aee-ci@COMMIT
        with:
          policies: policy.aee
      - name: Check the layout
        run: aeepc fmt --check policy.aee
      # The whole of the base is checked out, since the policy may `use` other files.
      - name: Fail if the change permits more
        run: |
          git worktree add --quiet --detach "$RUNNER_TEMP/base" HEAD^1
          old=$RUNNER_TEMP/base/policy.aee
          [ -f "$old" ] || old=std.agent
          aeepc diff --format github "$old" policy.aee
