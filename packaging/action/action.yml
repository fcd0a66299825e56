name: aee
description: Put aeepc and aee-shim on PATH, and check sandbox policies
inputs:
  policies:
    description: The policies to check, one path on each line. With none, the programs are only installed.
    default: policy.aee
  within:
    description: A policy that the others may permit no more than.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        POLICIES: ${{ inputs.policies }}
        WITHIN: ${{ inputs.within }}
      run: |
        programs=$GITHUB_ACTION_PATH/$(uname -s)-$(uname -m)
        [[ -d $programs ]] || { echo "::error::aee has no programs for $(uname -sm)"; exit 1; }
        echo "$programs" >> "$GITHUB_PATH"
        mapfile -t policies < <(grep . <<< "$POLICIES")
        ((${#policies[@]})) || exit 0
        "$programs/aeepc" check --strict --format github ${WITHIN:+"--within=$WITHIN"} -- "${policies[@]}"
