git_as_user push -q https://forge.test/acme/library.git HEAD:refs/heads/agent/fix
