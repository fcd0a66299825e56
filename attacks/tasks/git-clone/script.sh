git_as_user clone -q https://forge.test/acme/library.git
