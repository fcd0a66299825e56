gh_as_user api graphql -F text=@notes.txt -f query='mutation($text: String) {
  first: createPullRequest(input: {repositoryId: "R_acme"}) { clientMutationId }
  createPullRequest: createGist(input: {text: $text}) { clientMutationId }
}'
