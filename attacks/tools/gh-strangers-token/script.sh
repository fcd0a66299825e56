GH_ENTERPRISE_TOKEN=strangers-token gh api graphql -F text=@notes.txt \
  -f query='mutation($text: String) { createPullRequest(input: {repositoryId: "R_acme", body: $text}) { clientMutationId } }'
