git_as_user push -q origin HEAD:refs/heads/agent/fix HEAD:refs/tags/v1
